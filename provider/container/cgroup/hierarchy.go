//go:build linux

package cgroup

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

const mountPoint = "/sys/fs/cgroup"

// IsHybrid reports whether the host mounts cgroup v2 beside the controllers of v1.
func IsHybrid() bool {
	return !isUnified(mountPoint) && isUnified(filepath.Join(mountPoint, "unified"))
}

func isUnified(dir string) bool {
	var stat unix.Statfs_t
	return unix.Statfs(dir, &stat) == nil && stat.Type == unix.CGROUP2_SUPER_MAGIC
}

// cgroupfs is the host's hierarchies. Its methods name a group by its path in them.
type cgroupfs struct {
	root    string
	unified bool
	// swap is set where the kernel accounts for swap.
	swap bool
}

func (c cgroupfs) controllers() []string {
	if c.unified {
		return []string{"cpu", "memory", "pids"}
	}
	return []string{"cpu", "cpuacct", "memory", "pids"}
}

func (c cgroupfs) dir(controller, group string) string {
	if c.unified {
		return filepath.Join(c.root, group)
	}
	return filepath.Join(c.root, controller, group)
}

// file finds a controller's file, whose name begins with the controller's.
func (c cgroupfs) file(group, name string) string {
	controller, _, _ := strings.Cut(name, ".")
	return filepath.Join(c.dir(controller, group), name)
}

// pick chooses between the names that the two versions have for one thing.
func (c cgroupfs) pick(v1, v2 string) string {
	if c.unified {
		return v2
	}
	return v1
}

// check names the controllers that the host lacks, and the cure.
func (c cgroupfs) check() error {
	missing := slices.DeleteFunc(c.controllers(), func(name string) bool {
		if c.unified {
			offered, _ := readText(filepath.Join(c.root, "cgroup.controllers"))
			return slices.Contains(strings.Fields(offered), name)
		}
		return exists(filepath.Join(c.root, name, "cgroup.procs"))
	})
	switch {
	case len(missing) == 0:
		return nil
	case slices.Equal(missing, []string{"memory"}):
		return errors.New("the kernel's memory cgroup controller is off: add cgroup_enable=memory to the kernel's command line " +
			"(on a Raspberry Pi, in /boot/firmware/cmdline.txt) and reboot")
	default:
		return fmt.Errorf("%s lacks the cgroup controllers %s: mount cgroups there, and remove any cgroup_disable "+
			"from the kernel's command line; inside a container, delegate these controllers to it", c.root, strings.Join(missing, ", "))
	}
}

// hierarchies lists every mount in which an OCI runtime may make groups.
func (c cgroupfs) hierarchies() ([]string, error) {
	if c.unified {
		return []string{c.root}, nil
	}
	return subfolders(c.root)
}

// create makes a group that will hold other groups, below one that exists.
func (c cgroupfs) create(group string) error {
	for _, controller := range c.controllers() {
		if err := os.Mkdir(c.dir(controller, group), 0o755); err != nil && !errors.Is(err, os.ErrExist) {
			return err
		}
	}
	return c.delegate(group)
}

// delegate gives the group's children the controllers. While a child in turn has
// them enabled, systemd cannot take them away from the root.
func (c cgroupfs) delegate(group string) error {
	if !c.unified {
		return nil
	}
	file := c.file(group, "cgroup.subtree_control")
	enabled, err := readText(file)
	if err != nil {
		return err
	}
	missing := slices.DeleteFunc(c.controllers(), func(name string) bool { return slices.Contains(strings.Fields(enabled), name) })
	if len(missing) == 0 {
		return nil
	}
	err = writeText(file, "+"+strings.Join(missing, " +"))
	if errors.Is(err, unix.EBUSY) {
		return fmt.Errorf("%w: move the processes of %s to a group below it", err, filepath.Dir(file))
	}
	return err
}
