package pods

import (
	"fmt"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"
)

// stuckAfter is far more than a step needs: a provider's calls are prompt, and
// the API server is waited for a few seconds at most.
const stuckAfter = 3 * time.Minute

// progress records what the workers are doing, for the liveness check.
type progress struct {
	mu sync.Mutex
	// busy says since when each pod has had a worker.
	busy map[types.UID]time.Time
	// running says that the workers should be taking work.
	running bool
	// waitingSince is when CheckLive first found the queue non-empty since a worker last took a pod.
	waitingSince time.Time
}

func (p *progress) setRunning(running bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.running, p.waitingSince = running, time.Time{}
}

func (p *progress) begin(uid types.UID) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.busy[uid], p.waitingSince = time.Now(), time.Time{}
}

func (p *progress) end(uid types.UID) {
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.busy, uid)
}

// CheckLive returns an error if a worker has spent minutes on one step, or if
// queued work has found no worker in the minutes between two calls. It takes no
// lock that a worker holds for long, and an absent API server does not fail it.
func (c *Controller) CheckLive() error {
	queued := c.queue.Len()
	p := &c.progress
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, since := range p.busy {
		if spent := time.Since(since); spent >= stuckAfter {
			return fmt.Errorf("a worker has been busy with one pod for %s", spent.Round(time.Second))
		}
	}
	switch {
	case queued == 0 || !p.running:
		p.waitingSince = time.Time{}
	case p.waitingSince.IsZero():
		p.waitingSince = time.Now()
	case time.Since(p.waitingSince) >= stuckAfter:
		return fmt.Errorf("no worker has taken any of %d queued pods for %s", queued, time.Since(p.waitingSince).Round(time.Second))
	}
	return nil
}
