// Package confine keeps a host process from the agent and from other pods, although
// all of them have the same user.
//
// Files are guarded by a mount namespace where the host allows user namespaces, and
// otherwise by Landlock. Neither guards signals or Unix sockets on every kernel, and
// Landlock does not guard a file's mode. So a seccomp filter hands those calls to a
// Broker outside the confinement. Landlock's own rules for signals would not do even
// where they exist: they would keep a preStop hook from signalling its container.
package confine

import (
	"cmp"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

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
	// Secrets are hidden, but for the Volumes inside them.
	Secrets []string
	// Private are hidden, but for what other fields name inside them.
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
	// IPCNotes is a folder for files named shm-*, sem-* and msg-*, each with the ID of a
	// System V object that the process has made.
	IPCNotes string
}

// Volume is a folder or a file that belongs to the pod.
type Volume struct {
	Path     string
	ReadOnly bool
}

// access is ordered: each value allows more than the one before.
type access int

const (
	hidden access = iota
	readOnly
	// devices may be written to, but not made or removed.
	devices
	// shared is for a folder that others use too, so a socket there may be anyone's.
	shared
	writable
)

// rule covers a path and all below it that has no rule of its own.
type rule struct {
	access access
	// source is the folder that takes the path's place, if any.
	source string
}

type rules map[string]rule

func withinAny(path string, dirs []string) bool {
	return slices.ContainsFunc(dirs, func(dir string) bool { return volume.Within(path, dir) })
}

// resolve leaves out the paths that lead nowhere.
func resolve(paths []string) []string {
	var resolved []string
	for _, path := range paths {
		if path, err := filepath.EvalSymlinks(path); err == nil {
			resolved = append(resolved, path)
		}
	}
	return resolved
}

// scratchFolders maps the host's folders that anyone may write to, to the pod's own.
func (p *Policy) scratchFolders() map[string]string {
	folders := map[string]string{}
	for path, own := range map[string]string{"/tmp": p.Temp, "/var/tmp": p.Temp, "/dev/shm": p.SharedMemory} {
		if path, err := filepath.EvalSymlinks(path); err == nil {
			folders[path] = own
		}
	}
	return folders
}

// Closed lists the folders such as /tmp that the process cannot use at all. Landlock
// opens a folder only as a whole, so one that holds a secret stays closed.
func (p *Policy) Closed() []string {
	mounts, _ := readMounts()
	r := p.rules(mounts)
	return slices.DeleteFunc(slices.Sorted(maps.Keys(p.scratchFolders())), func(path string) bool {
		return p.Method != Landlock || r[path].access != hidden
	})
}

func (p *Policy) rules(mounts mountTable) rules {
	r := rules{"/": {access: readOnly}, "/dev": {access: devices}}
	scratch := p.scratchFolders()
	// A link on the way to a secret is guarded too, or it could be made to lead elsewhere.
	secrets := slices.Concat(p.Secrets, mounts.withAliases(resolve(p.Secrets)))
	for _, path := range slices.Concat(slices.Collect(maps.Keys(scratch)), p.Private, mounts.withAliases(resolve(p.Private))) {
		r[path] = rule{access: hidden}
	}
	for _, home := range resolve(p.Homes) {
		if !withinAny(home, secrets) {
			r.raise(home, readOnly)
			for _, path := range mounts.withAliases(privateEntries(home)) {
				r[path] = rule{access: hidden}
			}
		}
	}
	for _, path := range resolve(p.Readable) {
		if !withinAny(path, secrets) {
			r.raise(path, readOnly)
		}
	}
	for _, path := range secrets {
		r[path] = rule{access: hidden}
	}
	// The writable ones go first: a read-only mount takes nothing from them.
	for _, level := range []access{writable, readOnly} {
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
			r[path] = rule{access: writable, source: own}
		case p.Method == Landlock && !r.restrictBelow(path, shared):
			r[path] = rule{access: shared}
		}
	}
	return r
}

func (r rules) raise(path string, level access) {
	if r.access(path) < level {
		r[path] = rule{access: level}
	}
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

// access takes a clean, absolute path.
func (r rules) access(path string) access {
	for ; ; path = filepath.Dir(path) {
		if rule, found := r[path]; found {
			return rule.access
		}
	}
}

// restrictBelow reports whether anything inside dir has less than this access.
func (r rules) restrictBelow(dir string, level access) bool {
	for path, rule := range r {
		if rule.access < level && path != dir && volume.Within(path, dir) && !r.replaced(path, dir) {
			return true
		}
	}
	return false
}

func (r rules) allowBelow(dir string) bool {
	for path, rule := range r {
		if rule.access != hidden && volume.Within(path, dir) {
			return true
		}
	}
	return false
}

// hidesOnlyFiles reports whether dir and all folders below it can be listed without giving away a name that is hidden.
func (r rules) hidesOnlyFiles(dir string) bool {
	for path, rule := range r {
		if rule.access == hidden && volume.Within(path, dir) {
			if info, err := os.Stat(path); err != nil || info.IsDir() {
				return false
			}
		}
	}
	return true
}

// replaced reports whether another folder takes the place of one between dir and path.
func (r rules) replaced(path, dir string) bool {
	for ; r[path].source == ""; path = filepath.Dir(path) {
		if path == dir {
			return false
		}
	}
	return true
}

// grant opens a path with all that is below it.
type grant struct {
	path string
	rule
	kind fs.FileMode
	// listable is for a hidden folder whose names, and all those below it, are no secret.
	listable bool
}

// grants says the same as the rules by allowing only, which is all that Landlock can
// do, and which still holds when a hidden file is replaced. A folder that holds
// something hidden is opened entry by entry. It is listed as hidden, as is any
// other folder that only leads to grants.
// Each grant comes after those that it lies inside.
func (r rules) grants() []grant {
	var grants []grant
	var visit func(path string, inherited rule)
	visit = func(path string, inherited rule) {
		info, err := os.Lstat(path)
		if err != nil {
			return
		}
		if inherited.access == hidden {
			// A link gives nothing away, and may be the way to something that is allowed.
			if info.IsDir() && r.allowBelow(path) || info.Mode().Type() == fs.ModeSymlink {
				grants = append(grants, grant{path: path, kind: info.Mode().Type()})
			}
			return
		}
		// The root is never given whole, as a view is built on a root of its own.
		if path != "/" && (!info.IsDir() || !r.restrictBelow(path, inherited.access)) {
			grants = append(grants, grant{path: path, rule: inherited, kind: info.Mode().Type()})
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
