package remoteapi

import (
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"

	"k8s.io/client-go/rest"
)

func TestRateFallsWithEach429AndComesBack(t *testing.T) {
	var code atomic.Int32
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(int(code.Load())) }))
	defer server.Close()
	remote, err := NewClient(&rest.Config{Host: server.URL})
	if err != nil {
		t.Fatal(err)
	}
	defer remote.CloseConnections()
	rateAfter := func(answers int, status int32) float32 {
		code.Store(status)
		for range answers {
			remote.Core.RESTClient().Get().Throttle(nil).Do(t.Context())
		}
		return remote.rbac.RESTClient().GetRateLimiter().QPS()
	}
	for _, step := range []struct {
		answers int
		status  int32
		want    float32
	}{{2, http.StatusTooManyRequests, 125}, {20, http.StatusTooManyRequests, 2}, {600, http.StatusOK, 500}} {
		if got := rateAfter(step.answers, step.status); got != step.want {
			t.Errorf("after %d answers of %d the rate is %v, want %v", step.answers, step.status, got, step.want)
		}
	}
}
