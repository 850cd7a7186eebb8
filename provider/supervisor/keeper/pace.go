package keeper

import "time"

// The keeper's work on a log is not charged to the pod's cgroup, so a flood must be
// held back here. The pod then waits on its full pipe, and nothing is lost.
const (
	// paceSlice is the work after which a stream may have to rest.
	paceSlice = 2 * time.Millisecond
	// A stream floods if it keeps the keeper busy for more than one part in floodShare.
	floodShare = 10
	// restFactor is the rest per unit of work. Rests are taken one at a time, so all
	// floods together get about a third of a core.
	restFactor = 3
	// longestRest keeps a stall of the disk from being paid for again.
	longestRest = 20 * time.Millisecond
)

// paced wraps one stream's sink. All streams share rests, which has room for one.
func paced(rests chan struct{}, sink func([]byte)) func([]byte) {
	var since time.Time
	var worked time.Duration
	return func(data []byte) {
		began := time.Now()
		if began.Sub(since) > floodShare*paceSlice {
			since, worked = began, 0
		}
		sink(data)
		if worked += time.Since(began); worked < paceSlice {
			return
		}
		rests <- struct{}{}
		time.Sleep(min(restFactor*worked, longestRest))
		<-rests
		since = time.Time{}
	}
}
