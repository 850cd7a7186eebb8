package plugin

import (
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
)

func TestLargestReplies(t *testing.T) {
	t.Parallel()
	for _, extra := range []string{"", " "} {
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			size := map[string]int{"/status": 16 << 20, "/delete": 1 << 20}[r.URL.Path]
			_, _ = io.WriteString(w, strings.Repeat(" ", size)+extra)
		}))
		t.Cleanup(server.Close)
		opts := settingsFor(t, server.URL)
		opts.Timeout = time.Minute
		c, err := newClient(opts)
		if err != nil {
			t.Fatal(err)
		}
		_, statusErr := c.ping(t.Context())
		deleteErr := c.delete(t.Context(), &v1.Pod{})
		if extra != "" {
			wantError(t, statusErr, "more than 16 MiB")
			wantError(t, deleteErr, "more than 1 MiB")
		} else if statusErr != nil || deleteErr != nil {
			t.Errorf("at the limit: %v, %v", statusErr, deleteErr)
		}
	}
}

// FuzzPing checks that what a plugin offers can be a Node's capacity, and grows only once.
func FuzzPing(f *testing.F) {
	f.Add([]byte(`{"resources":{"cpu":"1.5","memory":"1Gi","pods":"3","accelerators":[{"resourceType":"a.b/c","available":"2"}]}}`))
	f.Add([]byte(`{"resources":{"cpu":"-1","memory":"1e999999999","pods":"0.5"}}`))
	f.Fuzz(func(t *testing.T, body []byte) {
		var b backendInfo
		if b.raiseCapacity(parsePing(body)); b.raiseCapacity(parsePing(body)) || len(b.capacity) > maxResources {
			t.Errorf("%q grew twice, or too far: %v", body, b.capacity)
		}
		for name, amount := range b.capacity {
			if amount.Sign() < 0 || name != v1.ResourceCPU && name != v1.ResourceMemory && !amount.RoundUp(0) {
				t.Errorf("%q offers %s of %s", body, &amount, name)
			}
		}
	})
}
