//go:build linux

package cgroup

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/util/retry"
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

// byVersion chooses between the names that the two versions have for one thing.
func (c cgroupfs) byVersion(v1, v2 string) string {
	if c.unified {
		return v2
	}
	return v1
}

// check names the controllers that the host lacks, and says how to get them.
func (c cgroupfs) check() error {
	missing := slices.DeleteFunc(c.controllers(), func(name string) bool {
		if c.unified {
			return c.hasController("/", name)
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

// hasController reports whether cgroup v2 offers the controller to a group.
func (c cgroupfs) hasController(group, controller string) bool {
	offered, _ := readText(c.file(group, "cgroup.controllers"))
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
	return c.enableControllers(group)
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

// enableControllers gives the group's children the controllers. While a child in turn has
// them enabled, systemd cannot take them away from the root.
func (c cgroupfs) enableControllers(group string) error {
	if !c.unified {
		return nil
	}
	file := c.file(group, "cgroup.subtree_control")
	enabled, err := readText(file)
	if err != nil {
		return err
	}
	wanted := c.controllers()
	// Nothing is limited with it, but a group without it does not count its block I/O.
	if c.hasController(group, "io") {
		wanted = append(wanted, "io")
	}
	missing := slices.DeleteFunc(wanted, func(name string) bool { return slices.Contains(strings.Fields(enabled), name) })
	if len(missing) == 0 {
		return nil
	}
	err = writeText(file, "+"+strings.Join(missing, " +"))
	if errors.Is(err, unix.EBUSY) {
		return fmt.Errorf("%w: move the processes of %s to a group below it", err, filepath.Dir(file))
	}
	return err
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

// subfolders returns paths, and leaves out links.
func subfolders(dir string) ([]string, error) {
	entries, err := os.ReadDir(dir)
	var paths []string
	for _, entry := range entries {
		if entry.IsDir() {
			paths = append(paths, filepath.Join(dir, entry.Name()))
		}
	}
	return paths, err
}

func readText(path string) (string, error) {
	data, err := os.ReadFile(path)
	return strings.TrimSpace(string(data)), err
}

func writeText(path, text string) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_TRUNC, 0)
	if err != nil {
		return err
	}
	_, err = file.WriteString(text)
	if err := errors.Join(err, file.Close()); err != nil {
		return fmt.Errorf("setting %q: %w", text, err)
	}
	return nil
}

// readNumber reads a file's first word. It knows the three ways to spell unlimited.
func readNumber(path string) (int64, error) {
	text, err := readText(path)
	if err != nil {
		return 0, err
	}
	word, _, _ := strings.Cut(text, " ")
	if word == "max" || word == "-1" {
		return unlimited, nil
	}
	number, err := strconv.ParseInt(word, 10, 64)
	if err != nil {
		return 0, fmt.Errorf("reading %s: %w", path, err)
	}
	if number >= wholePages(unlimited-1) {
		return unlimited, nil
	}
	return number, nil
}

// readKeys reads the named values from a file of "key value" lines.
func readKeys(path string, keys ...string) ([]uint64, error) {
	text, err := readText(path)
	if err != nil {
		return nil, err
	}
	text = "\n" + text
	values := make([]uint64, len(keys))
	for i, key := range keys {
		_, rest, _ := strings.Cut(text, "\n"+key+" ")
		word, _, _ := strings.Cut(rest, "\n")
		if values[i], err = strconv.ParseUint(word, 10, 64); err != nil {
			return nil, fmt.Errorf("reading %s in %s: %w", key, path, err)
		}
	}
	return values, nil
}

// wholePages rounds a memory limit as the kernel does.
func wholePages(bytes int64) int64 {
	if bytes == unlimited {
		return bytes
	}
	return bytes - bytes%int64(os.Getpagesize())
}

func (c cgroupfs) quotaFile(group string) string {
	return c.file(group, c.byVersion("cpu.cfs_quota_us", "cpu.max"))
}

func (c cgroupfs) memoryFile(group string) string {
	return c.file(group, c.byVersion("memory.limit_in_bytes", "memory.max"))
}

func (c cgroupfs) swapFile(group string) string {
	return c.file(group, c.byVersion("memory.memsw.limit_in_bytes", "memory.swap.max"))
}

func (c cgroupfs) limits(group string) (limits, error) {
	l := limits{quota: unlimited}
	var errs [4]error
	if !c.place.NoCPU {
		l.shares, errs[0] = readNumber(c.file(group, c.byVersion("cpu.shares", "cpu.weight")))
		l.quota, errs[1] = readNumber(c.quotaFile(group))
	}
	l.memory, errs[2] = readNumber(c.memoryFile(group))
	l.pids, errs[3] = readNumber(c.file(group, "pids.max"))
	if c.unified {
		l.shares = sharesOfWeight(l.shares)
	}
	return l, errors.Join(errs[:]...)
}

// change writes the settings that differ.
func (c cgroupfs) change(group string, from, to limits) error {
	var errs []error
	if from.shares != to.shares && (!c.unified || weightOf(from.shares) != weightOf(to.shares)) {
		errs = append(errs, c.setShares(group, to.shares))
	}
	if from.quota != to.quota && !c.place.NoCPU {
		errs = append(errs, c.setQuota(group, to.quota))
	}
	if from.memory != wholePages(to.memory) {
		errs = append(errs, c.setMemory(group, from.memory, to.memory))
	}
	if from.pids != to.pids {
		errs = append(errs, writeText(c.file(group, "pids.max"), formatLimit(to.pids, "max")))
	}
	return errors.Join(errs...)
}

func formatLimit(limit int64, none string) string {
	if limit == unlimited {
		return none
	}
	return strconv.FormatInt(limit, 10)
}

func (c cgroupfs) setShares(group string, shares int64) error {
	if c.place.NoCPU {
		return nil
	}
	if c.unified {
		return writeText(c.file(group, "cpu.weight"), strconv.FormatInt(weightOf(shares), 10))
	}
	return writeText(c.file(group, "cpu.shares"), strconv.FormatInt(shares, 10))
}

// setQuota relies on the kernel's default period being ours.
func (c cgroupfs) setQuota(group string, quota int64) error {
	// v1 refuses a quota below a child's, and counts a deleted child for a moment longer.
	isRefused := func(err error) bool { return errors.Is(err, unix.EINVAL) }
	return retry.OnError(wait.Backoff{Duration: time.Millisecond, Factor: 2, Steps: 11}, isRefused, func() error {
		return writeText(c.quotaFile(group), formatLimit(quota, c.byVersion("-1", "max")))
	})
}

func (c cgroupfs) setMemory(group string, from, to int64) error {
	files := []string{c.memoryFile(group)}
	// v1 limits memory and swap together, and never to less than memory alone.
	if !c.unified && c.swap {
		files = append(files, c.swapFile(group))
		if to > from {
			slices.Reverse(files)
		}
	}
	for _, file := range files {
		if err := writeText(file, formatLimit(to, c.byVersion("-1", "max"))); err != nil {
			return err
		}
	}
	return nil
}
