package keeper

import (
	"syscall"
	"time"
)

// orphan is a main process that an earlier keeper launched.
type orphan struct {
	host    *host
	id      identity
	marker  string
	endings chan ending
	// watched is false for a process that was found gone. Its PID, and so its
	// session's ID, may have served another since.
	watched bool
}

// adopt watches the process of a record from this boot.
func (h *host) adopt(run *runRecord) mainProcess {
	if run.Container {
		return adoptedContainer{h.watch(run)}
	}
	return h.watch(run)
}

func (h *host) watch(run *runRecord) *orphan {
	o := &orphan{host: h, id: run.Process, marker: run.Marker, endings: make(chan ending, 1)}
	// The watch comes first: only then does the check prove whose PID it holds.
	watch, err := watchExit(o.id.PID)
	if o.id.gone() {
		if err == nil {
			watch.close()
		}
		o.endings <- ending{lost: true}
		return o
	}
	o.watched = true
	go func() {
		if err == nil {
			defer watch.close()
			o.endings <- watch.wait()
			return
		}
		h.log.Warn("Cannot watch an adopted process, so checking on it every second", "pid", o.id.PID, "err", err)
		for o.id.running() {
			time.Sleep(time.Second)
		}
		o.endings <- ending{lost: true}
	}()
	return o
}

func (o *orphan) ended() <-chan ending { return o.endings }
func (o *orphan) sweep()               { o.host.sweep(o.id, o.marker, o.watched) }

func (o *orphan) signal(sig syscall.Signal) error {
	if sig == syscall.SIGKILL {
		return o.host.killTree(o.id, o.id.signal)
	}
	return o.id.signal(sig)
}
