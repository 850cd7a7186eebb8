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
	// place is zero for a Tree, whose paths start at the roots.
	place place
}

func (c cgroupfs) controllers() []string {
	switch {
	case !c.unified:
		return []string{"cpu", "cpuacct", "memory", "pids"}
	case c.place.NoCPU:
		return []string{"memory", "pids"}
	default:
		return []string{"cpu", "memory", "pids"}
	}
}

func (c cgroupfs) dir(controller, group string) string {
	if c.unified {
		controller = ""
	}
	for _, b := range c.place.Bases {
		if b.Hierarchy == controller {
			return filepath.Join(c.root, controller, b.Group, group)
		}
	}
	return filepath.Join(c.root, controller, group)
}

// dirs lists the group's folders in the hierarchies that this package fills.
func (c cgroupfs) dirs(group string) []string {
	var dirs []string
	for _, controller := range c.controllers() {
		dirs = append(dirs, c.dir(controller, group))
	}
	for _, b := range c.place.Bases {
		dirs = append(dirs, c.dir(b.Hierarchy, group))
	}
	slices.Sort(dirs)
	return slices.Compact(dirs)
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
			return c.offers(name)
		}
		return exists(filepath.Join(c.root, name, "cgroup.procs"))
	})
	switch {
	case len(missing) == 0:
		return nil
	case slices.Equal(missing, []string{"memory"}) && c.dir("", "/") == c.root:
		return errors.New("the kernel's memory cgroup controller is off: add cgroup_enable=memory to the kernel's command line " +
			"(on a Raspberry Pi, in /boot/firmware/cmdline.txt) and reboot")
	default:
		return fmt.Errorf("%s lacks the cgroup controllers %s: mount cgroups there, and remove any cgroup_disable "+
			"from the kernel's command line; inside a container, delegate these controllers to it", c.dir("", "/"), strings.Join(missing, ", "))
	}
}

// offers reports whether cgroup v2 has the controller where paths start.
func (c cgroupfs) offers(controller string) bool {
	offered, _ := readText(c.file("/", "cgroup.controllers"))
	return slices.Contains(strings.Fields(offered), controller)
}

// hierarchies lists every folder in which this package or an OCI runtime may make groups.
func (c cgroupfs) hierarchies() ([]string, error) {
	if c.unified || len(c.place.Bases) > 0 {
		return c.dirs("/"), nil
	}
	return subfolders(c.root)
}

// create makes a group that will hold other groups, below one that exists.
func (c cgroupfs) create(group string) error {
	if err := c.createLeaf(group); err != nil {
		return err
	}
	return c.delegate(group)
}

// createLeaf makes a group that can hold processes.
func (c cgroupfs) createLeaf(group string) error {
	for _, dir := range c.dirs(group) {
		if err := os.Mkdir(dir, 0o755); err != nil && !errors.Is(err, os.ErrExist) {
			return err
		}
	}
	return nil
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
