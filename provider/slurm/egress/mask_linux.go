package egress

import "golang.org/x/sys/unix"

// withoutSIGTERM calls start with that signal blocked on the caller's locked thread. Slurm sends
// it to every process of a job, and a pod needs its network throughout its grace period.
// Ignoring it would not do, as pasta installs a handler.
func withoutSIGTERM(start func() error) error {
	var blocked, before unix.Sigset_t
	blocked.Val[0] = 1 << (unix.SIGTERM - 1)
	if err := unix.PthreadSigmask(unix.SIG_BLOCK, &blocked, &before); err != nil {
		return err
	}
	defer func() { _ = unix.PthreadSigmask(unix.SIG_SETMASK, &before, nil) }()
	return start()
}
