// Package confine keeps a host process from the agent and from other pods, although
// all of them have the same user.
//
// Files are guarded by a mount namespace where the host allows user namespaces, and
// otherwise by Landlock. Neither guards signals or Unix sockets on every kernel, and
// Landlock does not guard a file's mode. So a seccomp filter hands those calls to a
// Broker outside the confinement. Landlock's own rules for signals would not do even
// where they exist: they would keep a preStop hook from signalling its container.
//
// The filter is assembled with x/net/bpf, because libseccomp needs cgo.
package confine

import (
	"cmp"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"

	"github.com/vkubelet/vkubelet/provider/supervisor/volume"
)

// Method is the way in which files are guarded.
type Method string

// The methods, the better one first.
const (
	Namespaces Method = "namespaces"
	Landlock   Method = "landlock"
)

// Policy says what a process may do with files. It may read all that its user may
// and write nothing, except as the fields say. Paths are absolute.
type Policy struct {
	Method Method
	// Secrets are hidden, except for the Volumes inside them.
	Secrets []string
	// Private paths are hidden, except for what other fields name inside them.
	Private []string
	// Homes have their dot files hidden, and the files that only their owner may read.
	Homes []string
	// Readable are exempt from Private and Homes.
	Readable []string
	// Volumes have no symbolic link in their paths.
	Volumes []Volume
	// Temp stands in for /tmp and /var/tmp, and SharedMemory for /dev/shm, if the
	// method is Namespaces.
	Temp, SharedMemory string
	// IPCNotes is a directory for files named shm-*, sem-* and msg-*, each with the ID of a
	// System V object that the process has made.
	IPCNotes string
}

// Volume is a directory or a file that belongs to the pod.
type Volume struct {
	Path     string
	ReadOnly bool
}

// scratchDirs maps each of the host's world-writable directories to the pod's own replacement.
func (p *Policy) scratchDirs() map[string]string {
	dirs := map[string]string{}
	for path, own := range map[string]string{"/tmp": p.Temp, "/var/tmp": p.Temp, "/dev/shm": p.SharedMemory} {
		if path, err := filepath.EvalSymlinks(path); err == nil {
			dirs[path] = own
		}
	}
	return dirs
}

// Closed lists the directories such as /tmp that the process cannot use at all. Landlock
// opens a directory only as a whole, so one that holds a secret stays closed.
func (p *Policy) Closed() []string {
	mounts, _ := readMounts()
	r := p.rules(mounts)
	return slices.DeleteFunc(slices.Sorted(maps.Keys(p.scratchDirs())), func(path string) bool {
		return p.Method != Landlock || r[path].access != hidden
	})
}

func (p *Policy) rules(mounts mountTable) pathRules {
	r := pathRules{"/": {access: readOnly}, "/dev": {access: devices}}
	scratch := p.scratchDirs()
	// A link on the way to a secret is guarded too, or it could be made to lead elsewhere.
	secrets := slices.Concat(p.Secrets, mounts.withAliases(resolve(p.Secrets)))
	for _, path := range slices.Concat(slices.Collect(maps.Keys(scratch)), p.Private, mounts.withAliases(resolve(p.Private))) {
		r[path] = pathRule{access: hidden}
	}
	for _, home := range resolve(p.Homes) {
		if !withinAny(home, secrets) {
			r.raise(home, readOnly)
			for _, path := range mounts.withAliases(privateEntries(home)) {
				r[path] = pathRule{access: hidden}
			}
		}
	}
	for _, path := range resolve(p.Readable) {
		if !withinAny(path, secrets) {
			r.raise(path, readOnly)
		}
	}
	for _, path := range secrets {
		r[path] = pathRule{access: hidden}
	}
	// Writable volumes go first, so that a path that is also mounted read-only stays writable.
	for _, level := range []accessLevel{writable, readOnly} {
		for _, volume := range p.Volumes {
			if volume.ReadOnly == (level == readOnly) && !slices.Contains(secrets, volume.Path) {
				r.raise(volume.Path, level)
			}
		}
	}
	for path, own := range scratch {
		switch {
		case r[path].access != hidden || slices.Contains(secrets, path):
		case p.Method == Namespaces && own != "":
			r[path] = pathRule{access: writable, source: own}
		case p.Method == Landlock && !r.restrictsBelow(path, shared):
			r[path] = pathRule{access: shared}
		}
	}
	return r
}

func privateEntries(home string) (paths []string) {
	// What cannot be listed cannot be granted either.
	entries, _ := os.ReadDir(home)
	for _, entry := range entries {
		info, err := entry.Info()
		if err != nil || strings.HasPrefix(entry.Name(), ".") || info.Mode().IsRegular() && info.Mode()&0o044 == 0 {
			paths = append(paths, filepath.Join(home, entry.Name()))
		}
	}
	return paths
}

func withinAny(path string, dirs []string) bool {
	return slices.ContainsFunc(dirs, func(dir string) bool { return volume.Within(path, dir) })
}

// resolve follows symbolic links, and leaves out the paths that do not exist.
func resolve(paths []string) []string {
	var resolved []string
	for _, path := range paths {
		if path, err := filepath.EvalSymlinks(path); err == nil {
			resolved = append(resolved, path)
		}
	}
	return resolved
}

// mountTable is in the kernel's order, in which a mount follows those that it covers.
type mountTable []*mountinfo.Info

func readMounts() (mountTable, error) { return mountinfo.GetMounts(nil) }

// mountOf returns the mount that holds a resolved path. That is nil only in a chroot, whose own
// mount is not listed.
func (t mountTable) mountOf(path string) (found *mountinfo.Info) {
	for _, m := range t {
		if volume.Within(path, m.Mountpoint) && (found == nil || len(m.Mountpoint) >= len(found.Mountpoint)) {
			found = m
		}
	}
	return found
}

// withAliases adds to resolved paths the other paths at which bind mounts show the same files.
func (t mountTable) withAliases(paths []string) (all []string) {
	for _, path := range paths {
		all = append(all, path)
		own := t.mountOf(path)
		if own == nil {
			continue
		}
		inside := filepath.Join(own.Root, strings.TrimPrefix(path, own.Mountpoint))
		for _, m := range t {
			original, alias := path, m.Mountpoint
			switch {
			case m == own || m.Major != own.Major || m.Minor != own.Minor:
				continue
			case volume.Within(inside, m.Root):
				alias = filepath.Join(alias, strings.TrimPrefix(inside, m.Root))
			case volume.Within(m.Root, inside):
				original = filepath.Join(path, strings.TrimPrefix(m.Root, inside))
			default:
				continue
			}
			// Another mount may cover either.
			if alias != "/" && sameFile(original, alias) {
				all = append(all, alias)
			}
		}
	}
	return all
}

func sameFile(a, b string) bool {
	first, errA := os.Lstat(a)
	second, errB := os.Lstat(b)
	return errA == nil && errB == nil && os.SameFile(first, second)
}

// accessLevel is ordered: each value allows more than the one before.
type accessLevel int

const (
	hidden accessLevel = iota
	readOnly
	// devices may be written to, but not made or removed.
	devices
	// shared is for a directory that others use too, so a socket there may be anyone's.
	shared
	writable
)

// pathRule covers a path and all below it that has no rule of its own.
type pathRule struct {
	access accessLevel
	// source is the directory that takes the path's place, if any.
	source string
}

type pathRules map[string]pathRule

func (r pathRules) raise(path string, level accessLevel) {
	if r.access(path) < level {
		r[path] = pathRule{access: level}
	}
}

// access takes a clean, absolute path.
func (r pathRules) access(path string) accessLevel {
	for ; ; path = filepath.Dir(path) {
		if rule, found := r[path]; found {
			return rule.access
		}
	}
}

// restrictsBelow reports whether anything inside dir has less than this access.
func (r pathRules) restrictsBelow(dir string, level accessLevel) bool {
	for path, rule := range r {
		if rule.access < level && path != dir && volume.Within(path, dir) && !r.replaced(path, dir) {
			return true
		}
	}
	return false
}

func (r pathRules) allowsBelow(dir string) bool {
	for path, rule := range r {
		if rule.access != hidden && volume.Within(path, dir) {
			return true
		}
	}
	return false
}

// hidesOnlyFiles reports whether dir and all directories below it can be listed without giving away a name that is hidden.
func (r pathRules) hidesOnlyFiles(dir string) bool {
	for path, rule := range r {
		if rule.access == hidden && volume.Within(path, dir) {
			if info, err := os.Stat(path); err != nil || info.IsDir() {
				return false
			}
		}
	}
	return true
}

// replaced reports whether another directory takes the place of one between dir and path.
func (r pathRules) replaced(path, dir string) bool {
	for ; r[path].source == ""; path = filepath.Dir(path) {
		if path == dir {
			return false
		}
	}
	return true
}

// grant allows access to a path and everything below it.
type grant struct {
	path string
	pathRule
	kind fs.FileMode
	// listable is for a hidden directory whose names, and all those below it, are no secret.
	listable bool
}

// grants expresses the rules as an allowlist, which is all that Landlock supports, and which still
// holds when a hidden file is replaced. A directory that holds something hidden is granted entry by
// entry, and is itself listed as hidden, as is any other that only leads to grants. Each grant
// comes after those that contain it.
func (r pathRules) grants() []grant {
	var grants []grant
	var visit func(path string, inherited pathRule)
	visit = func(path string, inherited pathRule) {
		info, err := os.Lstat(path)
		if err != nil {
			return
		}
		if inherited.access == hidden {
			// A symbolic link reveals no content, and may lead to something that is allowed.
			if info.IsDir() && r.allowsBelow(path) || info.Mode().Type() == fs.ModeSymlink {
				grants = append(grants, grant{path: path, kind: info.Mode().Type()})
			}
			return
		}
		// The root is never given whole, as a view is built on a root of its own.
		if path != "/" && (!info.IsDir() || !r.restrictsBelow(path, inherited.access)) {
			grants = append(grants, grant{path: path, pathRule: inherited, kind: info.Mode().Type()})
			return
		}
		grants = append(grants, grant{path: path, kind: fs.ModeDir, listable: r.hidesOnlyFiles(path)})
		entries, _ := os.ReadDir(path)
		for _, entry := range entries {
			inner := filepath.Join(path, entry.Name())
			if _, hasOwn := r[inner]; !hasOwn {
				visit(inner, inherited)
			}
		}
	}
	for path, rule := range r {
		visit(path, rule)
	}
	slices.SortFunc(grants, func(a, b grant) int { return cmp.Compare(a.path, b.path) })
	return grants
}
