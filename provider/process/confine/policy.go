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
	// The writable ones go first: a read-only mount takes nothing from them.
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
