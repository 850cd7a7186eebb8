package keeper

import "syscall"

// settle sees out a container's launch that lost its keeper. Afterwards
// the container has either been started, or is gone together with its records.
func (r *ociRuntime) settle(store store) error {
	t := r.task
	// A `start` that is still at work holds the lock.
	if err := t.dir.awaitLaunch(r.Patience, r.killCalls); err != nil {
		return err
	}
	if run, _, err := store.readRun(t.id); err != nil {
		return err
	} else if run != nil && t.dir.has(initFile) {
		if started, err := r.mayHaveStarted(run.Process); started || err != nil {
			return err
		}
	}
	t.log.Info("Deleting a container that was never started")
	r.discard()
	return t.dir.remove()
}

func (r *ociRuntime) mayHaveStarted(process identity) (bool, error) {
	if !process.awaitsExec() {
		return true, nil
	}
	status, err := r.status()
	if err != nil && process.awaitsExec() {
		r.task.log.Warn("Ending a container that may never start", "err", err)
		return true, process.signal(syscall.SIGKILL)
	}
	return status != "created", nil
}

// discard deletes a container that was never started, however far its creation got.
func (r *ociRuntime) discard() {
	r.killCalls()
	if err := r.run(runtimeCall{args: []string{"delete", "--force", r.task.id}}); err != nil {
		r.task.log.Warn("Could not delete a container", "err", err)
	}
}

// adoptedContainer is a container's init that an earlier keeper launched.
type adoptedContainer struct {
	*orphan
}

func (c adoptedContainer) signal(sig syscall.Signal) error { return c.id.signal(sig) }
func (c adoptedContainer) sweep()                          {}
