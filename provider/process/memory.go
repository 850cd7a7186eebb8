package process

import (
	"crypto/rand"
	"errors"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"

	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider/supervisor"
)

const (
	// memoryLink, in the state directory, leads to the agent's folder on a tmpfs.
	memoryLink   = "memory"
	memoryPrefix = "vkubelet-"
	// ownerLink, in that folder, has the text "<mount namespace> <state directory>".
	ownerLink = "owner"
)

// memoryFolder keeps Secrets off the disk. It has a folder for each pod, and exists only
// while there is one. Anybody may take a name in /dev/shm, so no name is used twice.
type memoryFolder struct {
	stateDir string
	// places lists the usable tmpfs mounts, the best first.
	places     func() []string
	warnOfDisk func()

	mu sync.Mutex
	// dir is where the folder is, or will be made.
	dir  string
	made bool
}

func openMemoryFolder(stateDir string, places func() []string, log *slog.Logger) *memoryFolder {
	m := &memoryFolder{stateDir: stateDir, places: places, warnOfDisk: sync.OnceFunc(func() {
		log.Warn("this host has no tmpfs that the agent can write to, so pods' Secrets and tokens are kept on disk", "path", stateDir)
	})}
	if m.dir, _ = os.Readlink(filepath.Join(stateDir, memoryLink)); isOwnFolder(m.dir) {
		// A copy of a state directory must not take the original's.
		_, owner := ownerOf(m.dir)
		m.made = owner == stateDir || owner == ""
	}
	if !m.made {
		m.chooseName()
	} else if filepath.Dir(m.dir) == stateDir {
		m.warnOfDisk()
	}
	for _, place := range places() {
		if err := sweepMemory(place); err != nil {
			log.Warn("could not remove the Secrets of a state directory that is gone", "error", err)
		}
	}
	return m
}

func (m *memoryFolder) chooseName() {
	place := m.stateDir
	if places := m.places(); len(places) > 0 {
		place = places[0]
	} else {
		m.warnOfDisk()
	}
	m.dir = filepath.Join(place, memoryPrefix+strings.ToLower(rand.Text()[:12]))
	m.made = false
}

// path has no symbolic links. It changes once the folder is removed, with the last pod or at a logout.
func (m *memoryFolder) path() string {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.lockedPath()
}

func (m *memoryFolder) lockedPath() string {
	if m.made && !isOwnFolder(m.dir) {
		m.chooseName()
	}
	return m.dir
}

// add makes the pod's folder.
func (m *memoryFolder) add(pod types.UID) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	dir := m.lockedPath()
	if !m.made {
		// The link comes first, so that no sweep finds the folder without it.
		link := filepath.Join(m.stateDir, memoryLink)
		if err := errors.Join(os.RemoveAll(link), os.Symlink(dir, link)); err != nil {
			return err
		}
		if err := os.Mkdir(dir, 0o700); err != nil {
			m.chooseName()
			return err
		}
		m.made = true
	}
	if os.Geteuid() == 0 {
		if err := os.Chmod(dir, 0o711); err != nil {
			return err
		}
	}
	return errors.Join(
		ignore(fs.ErrExist, os.Symlink(mountNamespace()+" "+m.stateDir, filepath.Join(dir, ownerLink))),
		ignore(fs.ErrExist, os.Mkdir(filepath.Join(dir, string(pod)), 0o700)),
	)
}

// remove removes the pod's folder, and the agent's with the last.
func (m *memoryFolder) remove(pod types.UID) error {
	if err := supervisor.RemoveTree(filepath.Join(m.path(), string(pod))); err != nil {
		return err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	dir := m.lockedPath()
	entries, err := os.ReadDir(dir)
	if err := ignore(fs.ErrNotExist, err); err != nil || slices.ContainsFunc(entries, func(e fs.DirEntry) bool { return e.Name() != ownerLink }) {
		return err
	}
	return errors.Join(os.RemoveAll(dir), os.RemoveAll(filepath.Join(m.stateDir, memoryLink)))
}

// sweepMemory removes this user's folders whose state directory was deleted with pods in it.
// It skips those of other mount namespaces, whose state directories may merely be invisible here.
func sweepMemory(place string) error {
	entries, err := os.ReadDir(place)
	for _, entry := range entries {
		dir := filepath.Join(place, entry.Name())
		if !strings.HasPrefix(entry.Name(), memoryPrefix) || !isOwnFolder(dir) {
			continue
		}
		namespace, stateDir := ownerOf(dir)
		if stateDir == "" || namespace != mountNamespace() {
			continue
		}
		linked, linkErr := os.Readlink(filepath.Join(stateDir, memoryLink))
		if linked != dir && ignore(fs.ErrNotExist, linkErr) == nil {
			err = errors.Join(err, supervisor.RemoveTree(dir))
		}
	}
	return err
}

func ownerOf(dir string) (namespace, stateDir string) {
	text, _ := os.Readlink(filepath.Join(dir, ownerLink))
	namespace, stateDir, _ = strings.Cut(text, " ")
	return namespace, stateDir
}

// mountNamespace is empty on a system that has none.
func mountNamespace() string {
	name, _ := os.Readlink("/proc/self/ns/mnt")
	return name
}

func isOwnFolder(path string) bool {
	info, err := os.Lstat(path)
	return err == nil && info.IsDir() && int(info.Sys().(*syscall.Stat_t).Uid) == os.Geteuid()
}

// ignore returns err unless it is of this kind.
func ignore(kind, err error) error {
	if errors.Is(err, kind) {
		return nil
	}
	return err
}
