//go:build linux

package namespace

import "golang.org/x/sys/unix"

// VisitNetworks calls visit, with the index of each set, on a thread that has joined the set's
// network namespace. It skips a set that has none.
func VisitNetworks(sets []Set, visit func(index int)) error {
	if len(sets) == 0 {
		return nil
	}
	// One thread does them all, since changing threads costs more than the visit.
	return onLockedThread("net", func() error {
		for i, set := range sets {
			fd, err := unix.Open(set.Network(), unix.O_RDONLY|unix.O_CLOEXEC, 0)
			if err != nil {
				continue
			}
			err = unix.Setns(fd, unix.CLONE_NEWNET)
			_ = unix.Close(fd)
			if err == nil {
				visit(i)
			}
		}
		return nil
	})
}
