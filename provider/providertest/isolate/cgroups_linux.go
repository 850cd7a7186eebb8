package isolate

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

const (
	cgroupRoot = "/sys/fs/cgroup"
	// hybridRoot is where a hybrid host has its v2 hierarchy.
	hybridRoot = cgroupRoot + "/unified"
	// hybridMarker exists inside if the host is hybrid.
	hybridMarker = marker + "-hybrid"
)

// cgroups are the groups that become the roots inside.
type cgroups struct {
	V2     bool
	Groups []group
}

type group struct {
	// Controllers names a v1 hierarchy, as in "cpu,cpuacct" or "name=systemd". It is empty for v2.
	Controllers string
	Dir         string
}

func isV2(dir string) bool {
	var stat unix.Statfs_t
	return unix.Statfs(dir, &stat) == nil && stat.Type == unix.CGROUP2_SUPER_MAGIC
}

func v1Root(controllers string) string {
	return filepath.Join(cgroupRoot, strings.TrimPrefix(controllers, "name="))
}

// plannedGroups places a group called name in each mounted hierarchy.
func plannedGroups(name string) (cgroups, error) {
	own, err := os.ReadFile("/proc/self/cgroup")
	if err != nil {
		return cgroups{}, err
	}
	c := cgroups{V2: isV2(cgroupRoot)}
	for line := range strings.Lines(string(own)) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		controllers, root := fields[1], v1Root(fields[1])
		if controllers == "" && !c.V2 {
			root = hybridRoot
		}
		if !exists(root + "/cgroup.procs") {
			continue
		}
		parent := filepath.Join(root, fields[2])
		if !exists(parent) { // in a container, the mount starts at the caller's group
			parent = root
		}
		if c.V2 {
			parent = delegatingAncestor(parent)
		}
		c.Groups = append(c.Groups, group{controllers, filepath.Join(parent, name)})
	}
	return c, nil
}

// delegatingAncestor finds the nearest group that hands down the controllers
// that pods need. On v2, one that holds a process, as the caller's does, cannot.
func delegatingAncestor(dir string) string {
	for ; dir != cgroupRoot; dir = filepath.Dir(dir) {
		text, _ := os.ReadFile(dir + "/cgroup.subtree_control")
		have := strings.Fields(string(text))
		if slices.Contains(have, "cpu") && slices.Contains(have, "memory") && slices.Contains(have, "pids") {
			break
		}
	}
	return dir
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

func (c cgroups) encode() string {
	text, _ := json.Marshal(c)
	return string(text)
}

func decodeGroups(text string) (cgroups, error) {
	var c cgroups
	err := json.Unmarshal([]byte(text), &c)
	return c, err
}

func (c cgroups) create() error {
	for _, g := range c.Groups {
		if err := os.Mkdir(g.Dir, 0o755); err != nil {
			return err
		}
		if !slices.Contains(strings.Split(g.Controllers, ","), "cpuset") {
			continue
		}
		// A v1 cpuset takes no process until it has both.
		for _, file := range []string{"/cpuset.cpus", "/cpuset.mems"} {
			value, err := os.ReadFile(filepath.Dir(g.Dir) + file)
			if err != nil {
				return err
			}
			if err := os.WriteFile(g.Dir+file, value, 0); err != nil {
				return err
			}
		}
	}
	return nil
}

func join(dir string) error { return os.WriteFile(dir+"/cgroup.procs", []byte("0"), 0) }

// enter moves this process into the groups, and roots the calling thread's view there.
func (c cgroups) enter() error {
	for _, g := range c.Groups {
		if err := join(g.Dir); err != nil {
			return err
		}
	}
	return unix.Unshare(unix.CLONE_NEWCGROUP)
}

// mount shows either v2 or plain v1, since crun refuses a hybrid.
func (c cgroups) mount() error {
	if c.V2 {
		return mountV2()
	}
	if err := mount("tmpfs", cgroupRoot, inert, "mode=755"); err != nil {
		return err
	}
	for _, g := range c.Groups {
		if g.Controllers == "" {
			if err := os.WriteFile(hybridMarker, nil, 0o644); err != nil {
				return err
			}
			continue
		}
		root, options := v1Root(g.Controllers), g.Controllers
		if strings.HasPrefix(options, "name=") {
			options = "none," + options
		}
		if err := os.Mkdir(root, 0o755); err != nil {
			return err
		}
		if err := mount("cgroup", root, inert, options); err != nil {
			return err
		}
		if names := strings.Split(g.Controllers, ","); len(names) > 1 {
			for _, name := range names {
				if err := os.Symlink(g.Controllers, v1Root(name)); err != nil {
					return err
				}
			}
		}
	}
	return nil
}

// mountV2 empties the root into a leaf, so that it can hand down its controllers.
func mountV2() error {
	const leaf = cgroupRoot + "/init"
	if err := mount("cgroup2", cgroupRoot, inert, ""); err != nil {
		return err
	}
	if err := os.Mkdir(leaf, 0o755); err != nil {
		return err
	}
	if err := join(leaf); err != nil {
		return err
	}
	available, err := os.ReadFile(cgroupRoot + "/cgroup.controllers")
	if err != nil {
		return err
	}
	for name := range strings.FieldsSeq(string(available)) {
		if err := os.WriteFile(cgroupRoot+"/cgroup.subtree_control", []byte("+"+name), 0); err != nil {
			return fmt.Errorf("enable %s: %w", name, err)
		}
	}
	return nil
}

func (c cgroups) remove() error {
	var failures []error
	for _, g := range c.Groups {
		// A group stays busy for a moment after its last process is reaped.
		err := removeTree(g.Dir)
		for tries := 0; errors.Is(err, unix.EBUSY) && tries < 100; tries++ {
			time.Sleep(20 * time.Millisecond)
			err = removeTree(g.Dir)
		}
		failures = append(failures, err)
	}
	return errors.Join(failures...)
}

func removeTree(dir string) error {
	entries, err := os.ReadDir(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	for _, entry := range entries {
		if entry.IsDir() {
			if err := removeTree(filepath.Join(dir, entry.Name())); err != nil {
				return err
			}
		}
	}
	return os.Remove(dir)
}

// Hybrid mounts a v2 hierarchy beside the v1 ones until the test ends, and
// reports whether it could: only a hybrid host has both. Every process inside
// sees it, so the test must not be parallel.
func Hybrid(t testing.TB) bool {
	t.Helper()
	Need(t)
	if !exists(hybridMarker) {
		return false
	}
	if err := errors.Join(os.Mkdir(hybridRoot, 0o755), mount("cgroup2", hybridRoot, inert, "")); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := errors.Join(unix.Unmount(hybridRoot, unix.MNT_DETACH), os.Remove(hybridRoot)); err != nil {
			t.Error(err)
		}
	})
	return true
}
