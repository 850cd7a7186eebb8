package static

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

// A change counts once this many scans in a row have seen it. So half a file is not taken
// for a pod, nor an editor's save by rename for a removal. A removal takes longer, so that
// the pod of a renamed file is found under the new name before it is lost under the old.
const (
	scansToChange = 2
	scansToRemove = 3
)

// fileSet tracks the manifests at one path from scan to scan.
type fileSet struct {
	path, nodeName string
	// list is replaced in tests.
	list  func(path string) (manifests, others []string, err error)
	files map[string]*file
	// others are the entries that are not manifests.
	others []string
	// err is set while the path cannot be listed.
	err error
	// chosen has the manifest in force for each pod, by namespace and name.
	chosen map[string]*manifest
	// scanned is false until the first scan, whose findings count at once.
	scanned bool
}

type file struct {
	// accepted is the version that good and err are about.
	accepted version
	// good is the last version that was a pod, or nil.
	good *manifest
	err  error

	// latest is the version that the last scan saw, and scans says how many in a row did.
	latest version
	scans  int
}

func newFileSet(path, nodeName string) *fileSet {
	if path != "" {
		path = filepath.Clean(path)
	}
	return &fileSet{path: path, nodeName: nodeName, list: list, files: map[string]*file{}, chosen: map[string]*manifest{}}
}

// restore takes the manifests that an earlier agent had in force, unless they came from another path.
func (s *fileSet) restore(manifests []*manifest) {
	for _, m := range manifests {
		if m.path == s.path || filepath.Dir(m.path) == s.path {
			s.files[m.path] = &file{good: m}
			s.chosen[m.key()] = m
		}
	}
}

// paths lists what a watch must cover. A file may be a link out of the folder.
func (s *fileSet) paths() []string { return append(sortedKeys(s.files), s.path) }

// scan reads every file, and accepts the changes that have settled.
func (s *fileSet) scan() {
	atOnce := !s.scanned
	s.scanned = true
	var listed []string
	if listed, s.others, s.err = s.list(s.path); s.err != nil {
		return
	}
	for _, path := range listed {
		if s.files[path] == nil {
			s.files[path] = &file{}
		}
	}
	for path, f := range s.files {
		r := reading{err: fs.ErrNotExist}
		if slices.Contains(listed, path) {
			r = read(path)
		}
		if !f.observe(r, atOnce) {
			continue
		}
		f.accept(path, s.nodeName, r)
		if errors.Is(r.err, fs.ErrNotExist) {
			delete(s.files, path)
		}
	}
}

// observe reports whether the reading is a change that has settled.
func (f *file) observe(r reading, atOnce bool) bool {
	if seen := r.version(); seen != f.latest {
		f.latest = seen
		f.scans = 0
	}
	f.scans++
	needed := scansToChange
	if r.isGone() {
		needed = scansToRemove
	}
	return !f.isSettled() && (atOnce || f.scans >= needed)
}

func (f *file) isSettled() bool { return f.latest == f.accepted }

func (f *file) accept(path, nodeName string, r reading) {
	f.accepted = f.latest
	f.err = r.err
	if r.isGone() {
		f.good = nil
	}
	if r.err != nil {
		return
	}
	var m *manifest
	if m, f.err = parse(r.content, nodeName); f.err == nil {
		m.path = path
		m.setSeen(time.Now())
		f.good = m
	}
}

// isSettled reports whether no change waits for another scan.
func (s *fileSet) isSettled() bool {
	for _, f := range s.files {
		if !f.isSettled() && s.err == nil {
			return false
		}
	}
	return true
}

// resolve chooses one manifest for each pod, and lists all that is wrong at present.
func (s *fileSet) resolve() ([]*manifest, []problem) {
	chosen := map[string]*manifest{}
	for _, f := range s.files {
		// A bad file's earlier pod may go on, but does not start.
		if f.err != nil && f.good != nil && !s.isInForce(f.good) {
			f.good = nil
		}
		if m := f.good; m != nil && (chosen[m.key()] == nil || s.compare(m, chosen[m.key()]) < 0) {
			chosen[m.key()] = m
		}
	}
	var manifests []*manifest
	for _, key := range sortedKeys(chosen) {
		m := chosen[key]
		if before := s.chosen[key]; before != nil && before.pod.UID == m.pod.UID {
			m.setSeen(before.seen)
		}
		manifests = append(manifests, m)
	}
	s.chosen = chosen
	return manifests, s.problems()
}

func (s *fileSet) isInForce(m *manifest) bool {
	chosen := s.chosen[m.key()]
	return chosen != nil && chosen.path == m.path
}

// compare orders two manifests of one pod so that a copy does not replace its original: first
// a file that is named after the pod, then the one in force, and then the one with the shorter name.
func (s *fileSet) compare(a, b *manifest) int {
	rank := func(m *manifest) int {
		stem := strings.TrimSuffix(filepath.Base(m.path), filepath.Ext(m.path))
		isNamedAfterPod := podName(stem, s.nodeName) == m.pod.Name
		switch {
		case isNamedAfterPod && s.isInForce(m):
			return 0
		case isNamedAfterPod:
			return 1
		case s.isInForce(m):
			return 2
		}
		return 3
	}
	return cmp.Or(cmp.Compare(rank(a), rank(b)), cmp.Compare(len(a.path), len(b.path)), cmp.Compare(a.path, b.path))
}

func (s *fileSet) problems() []problem {
	var problems []problem
	if s.err != nil {
		problems = append(problems, problem{kind: unreadablePath, path: s.path, err: s.err})
	}
	for _, path := range sortedKeys(s.files) {
		f := s.files[path]
		add := func(kind problemKind, err error) { problems = append(problems, problem{kind, path, err, f.accepted}) }
		switch {
		case f.err != nil && f.good != nil:
			add(badUpdate, f.err)
		case f.err != nil:
			add(badFile, f.err)
		case f.good == nil: // It is new, and has not settled.
		case !s.isInForce(f.good):
			// A renamed file is under both names until its removal has settled.
			if first := s.chosen[f.good.key()].path; f.isSettled() && s.files[first].isSettled() {
				add(duplicatePod, fmt.Errorf("it is ignored, as the pod %s comes from %s", f.good.key(), first))
			}
		case len(f.good.warnings) > 0:
			add(ignoredFields, errors.New(summarize(f.good.warnings)))
		}
	}
	for _, path := range s.others {
		problems = append(problems, problem{kind: ignoredFile, path: path, err: errExtension})
	}
	return problems
}
