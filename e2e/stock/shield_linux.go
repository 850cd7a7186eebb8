package stock

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// shieldHost covers, in this mount namespace, what a kubelet changes and no
// namespace holds: some of the kernel's settings, and fixed paths in /var/lib.
func shieldHost() error {
	dir, err := os.MkdirTemp("/run", "shield")
	if err != nil {
		return err
	}
	for _, setting := range []string{
		"kernel/keys/root_maxbytes", "kernel/keys/root_maxkeys", "kernel/panic", "kernel/panic_on_oops",
		"vm/overcommit_memory", "vm/panic_on_oom",
	} {
		if err := coverWithCopy("/proc/sys/"+setting, filepath.Join(dir, filepath.Base(setting))); err != nil {
			return fmt.Errorf("shielding %s from the kubelet: %w", setting, err)
		}
	}
	upper, work := filepath.Join(dir, "upper"), filepath.Join(dir, "work")
	if err := errors.Join(os.Mkdir(upper, 0o755), os.Mkdir(work, 0o755)); err != nil {
		return err
	}
	if err := unix.Mount("overlay", "/var/lib", "overlay", 0, "lowerdir=/var/lib,upperdir="+upper+",workdir="+work); err != nil {
		return fmt.Errorf("shielding /var/lib from the kubelet: %w", err)
	}
	return nil
}

func coverWithCopy(path, duplicate string) error {
	value, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	if err := os.WriteFile(duplicate, value, 0o644); err != nil {
		return err
	}
	return unix.Mount(duplicate, path, "", unix.MS_BIND, "")
}
