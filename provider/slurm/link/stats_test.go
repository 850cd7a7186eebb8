package link

import (
	"context"
	"sync/atomic"
	"testing"
	"time"

	stats "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
)

// stuckPod is measured as in a shared folder that hangs, which no context ends.
type stuckPod struct {
	Pod
	calls    atomic.Int32
	released chan struct{}
}

func (p *stuckPod) Stats(context.Context) (*stats.Summary, error) {
	p.calls.Add(1)
	<-p.released
	return &stats.Summary{}, nil
}

func TestScrapesDoNotPileUpInAStuckJob(t *testing.T) {
	pod := &stuckPod{released: make(chan struct{})}
	listener := listen(t)
	a := serveOn(t, listener)
	agent, err := Connect(t.Context(), dial(t, listener.Addr().String()), uid, keyOf(uid), pod)
	must(t, err)
	defer agent.Close()
	job := <-a.connected
	for range 5 {
		ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
		_, err := job.Stats(ctx)
		cancel()
		fails(t, "a scrape", err, context.DeadlineExceeded)
	}
	if calls := pod.calls.Load(); calls > 1 {
		t.Errorf("%d calls are stuck", calls)
	}
	close(pod.released)
	_, err = job.Stats(t.Context())
	must(t, err)
}
