package confine

import (
	"cmp"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/vkubelet/vkubelet/provider/supervisor/volume"
)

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
			// A link gives nothing away, and may be the way to something that is allowed.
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
