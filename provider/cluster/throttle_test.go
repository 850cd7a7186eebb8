package cluster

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
	remote, err := Options{Remote: &rest.Config{Host: server.URL}}.client()
	if err != nil {
		t.Fatal(err)
	}
	defer remote.hangUp()
	rateAfter := func(answers int, status int32) float32 {
		code.Store(status)
		for range answers {
			remote.CoreV1().RESTClient().Get().Throttle(nil).Do(t.Context())
		}
		return remote.RbacV1().RESTClient().GetRateLimiter().QPS()
	}
	equal(t, 125, rateAfter(2, http.StatusTooManyRequests))
	equal(t, 2, rateAfter(20, http.StatusTooManyRequests))
	equal(t, 500, rateAfter(600, http.StatusOK))
}
