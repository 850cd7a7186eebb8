package kube

import (
	"net/http"
	"net/http/httptest"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

// slowServer answers each request after a delay, on the fake clock.
type slowServer time.Duration

func (s slowServer) RoundTrip(request *http.Request) (*http.Response, error) {
	select {
	case <-time.After(time.Duration(s)):
		return &http.Response{Body: http.NoBody}, nil
	case <-request.Context().Done():
		return nil, request.Context().Err()
	}
}

func TestHeartbeatsQueueWithoutTimingOut(t *testing.T) {
	const nodes = 1000
	for delay, want := range map[time.Duration]int32{time.Second: nodes, time.Hour: 0} {
		synctest.Test(t, func(t *testing.T) {
			transport, began := newInFlightLimiter(slowServer(delay)), time.Now()
			var answered atomic.Int32
			var requests sync.WaitGroup
			for range nodes {
				requests.Go(func() {
					if response, err := transport.RoundTrip(httptest.NewRequest(http.MethodPut, "/lease", nil)); err == nil {
						answered.Add(1)
						response.Body.Close()
					}
				})
			}
			requests.Wait()
			if took := time.Since(began); answered.Load() != want || took < nodes/maxInFlight*time.Second || took > queueTimeout+heartbeatTimeout {
				t.Errorf("with answers after %s: %d answered in %s, want %d, a few at a time, and none left waiting", delay, answered.Load(), took, want)
			}
		})
	}
}
