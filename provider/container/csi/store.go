//go:build linux

package csi

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"

	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/container/plugins"
	"github.com/vkubelet/vkubelet/provider/records"
	"github.com/vkubelet/vkubelet/provider/supervisor/mount"
)

const folderMode = 0o750

// store keeps each record twice: in the state directory, and beside its mount point. Either stands in for
// the other. In the kubelet's folder it removes nothing but those files and empty folders.
type store struct {
	node    string
	log     *slog.Logger
	dir     *plugins.Dir
	mounts  records.Folder[record]
	drivers records.Folder[storagev1.CSIDriverSpec]
	// folders keeps one volume from removing the empty folder in which another is about to make its own.
	folders sync.Mutex
}

func newStore(host provider.Host, dir *plugins.Dir) *store {
	return &store{
		node: host.NodeName, log: host.Log, dir: dir,
		mounts:  records.Folder[record](filepath.Join(host.StateDir, "csi", "mounts")),
		drivers: records.Folder[storagev1.CSIDriverSpec](filepath.Join(host.StateDir, "csi", "drivers")),
	}
}

// load returns the records, and the names of pods' records of which no copy can be read. It mends damaged copies.
func (s *store) load() ([]record, sets.Set[recordName], error) {
	found, unreadable := map[recordName]record{}, sets.New[recordName]()
	paths, err := openIfThere(s.mounts)
	if _, other := openIfThere(s.drivers); err != nil || other != nil {
		return nil, nil, errors.Join(err, other)
	}
	for _, path := range paths {
		name := recordName(strings.TrimSuffix(filepath.Base(path), records.Suffix))
		r, err := s.mounts.Read(path)
		if err != nil || !r.isValid() || r.name() != name {
			unreadable.Insert(name)
			continue
		}
		found[name] = r
		// A file that is missing stays so: that is how an operator gives up.
		if twin, _ := s.mounts.Read(r.dataFile()); twin != r && !s.isGivenUp(r) && !s.isOthers(r) {
			s.mend(r)
		}
	}
	for _, path := range append(s.glob(filepath.Join("pods/*", targetFolder, "*", dataName)), s.glob(filepath.Join(stagingFolder, "*/*", dataName))...) {
		r, err := s.mounts.Read(path)
		if _, known := found[r.name()]; !known && err == nil && r.isValid() && r.Node == s.node && r.dataFile() == path {
			found[r.name()] = r
			unreadable.Delete(r.name())
			s.mend(r)
		}
	}
	for name := range unreadable {
		s.log.Error("both copies of a CSI volume's record are damaged", "path", s.path(name))
		if name.pod() == "" {
			unreadable.Delete(name)
			if staged, ok := s.stagingOfPods(name, found); ok {
				found[name] = staged
				s.mend(staged)
			}
		}
	}
	return slices.Collect(maps.Values(found)), unreadable, nil
}

func openIfThere[R any](folder records.Folder[R]) ([]string, error) {
	if _, err := os.Stat(string(folder)); errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	return folder.Open()
}

// stagingOfPods rebuilds the record of a staging path from that of a pod which uses the volume.
func (s *store) stagingOfPods(name recordName, found map[recordName]record) (record, bool) {
	for _, r := range found {
		staged := record{Driver: r.Driver, Handle: r.Handle, Node: r.Node, Attach: r.Attach, Path: s.stagingPath(source{CSIVolume: r.volume()})}
		if staged.name() == name {
			return staged, true
		}
	}
	return record{}, false
}

func (s *store) mend(r record) {
	s.log.Warn("a copy of a CSI volume's record was damaged, and is written again", "path", r.Path, "error", s.save(r))
}

// glob looks in the kubelet's folder, if that is this node's.
func (s *store) glob(pattern string) []string {
	if s.dir.Problem() != nil {
		return nil
	}
	paths, _ := fs.Glob(os.DirFS(s.dir.Path()), pattern) // the patterns are constants
	for i, path := range paths {
		paths[i] = s.dir.Path(path)
	}
	return paths
}

// isOthers reports whether a kubelet or another agent has taken over the folder that the record is about.
func (s *store) isOthers(r record) bool {
	return s.dir.Problem() != nil && strings.HasPrefix(r.Path, s.dir.Path()+"/")
}

func (s *store) path(name recordName) string { return s.mounts.Path(types.UID(name)) }

// save also makes the folders that a driver expects: a staging path, and the parent of a target path.
func (s *store) save(r record) error {
	if err := os.MkdirAll(string(s.mounts), 0o700); err != nil {
		return err
	}
	if err := errors.Join(s.mounts.Save(types.UID(r.name()), r), records.SyncFolder(string(s.mounts))); err != nil {
		return err
	}
	s.folders.Lock()
	err := os.MkdirAll(filepath.Dir(r.Path), folderMode)
	s.folders.Unlock()
	if err != nil {
		return err
	}
	// MkdirAll would look at what is mounted there, which may hang.
	if r.Pod == "" {
		if err := os.Mkdir(r.Path, folderMode); err != nil && !errors.Is(err, fs.ErrExist) {
			return err
		}
	}
	// It is written in place, since a temporary file that a crash left would keep the folder from going.
	file, err := os.OpenFile(r.dataFile(), os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	return errors.Join(json.NewEncoder(file).Encode(r), file.Sync(), file.Close())
}

// isGivenUp reports whether the file beside the mount point is gone. Unless the operator
// has deleted it, the driver was never called, or has undone its work.
func (s *store) isGivenUp(r record) bool {
	_, err := os.Lstat(r.dataFile())
	return errors.Is(err, fs.ErrNotExist)
}

// remove drops the record of a path at which nothing is mounted.
func (s *store) remove(r record) error {
	switch err := syscall.Rmdir(r.Path); {
	case errors.Is(err, syscall.EBUSY):
		return fmt.Errorf("driver %s has left %s mounted", r.Driver, r.Path)
	case err != nil && !errors.Is(err, fs.ErrNotExist):
		s.log.Warn("a CSI volume's mount point stays, as it may hold data", "path", r.Path, "error", err)
	}
	// Removals are synced, or a power cut could bring back the record of a pod that has finished.
	folder := filepath.Dir(r.Path)
	if err := os.Remove(r.dataFile()); err == nil {
		if err := records.SyncFolder(folder); err != nil {
			return err
		}
	} else if !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	s.folders.Lock()
	// Those above a staging path stay, as a driver's pod may have them mounted.
	for ; r.Pod != "" && filepath.Base(filepath.Dir(folder)) != "pods" && folder != "/"; folder = filepath.Dir(folder) {
		_ = syscall.Rmdir(folder) // one that is in use stays
	}
	_ = syscall.Rmdir(folder) // likewise
	s.folders.Unlock()
	return s.forget(r.name())
}

func (s *store) forget(name recordName) error {
	if err := s.mounts.Remove(types.UID(name)); err != nil {
		return err
	}
	if err := records.SyncFolder(string(s.mounts)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// detach is remove for a path that the driver has not unmounted.
func (s *store) detach(r record) error {
	if s.isOthers(r) {
		return s.forget(r.name())
	}
	if err := mount.Detach(r.Path); err != nil {
		return err
	}
	return s.remove(r)
}

// detachUnreadable is detach for a record of which only the name is left.
func (s *store) detachUnreadable(name recordName) error {
	for _, folder := range s.glob(filepath.Join("pods/*", targetFolder, "*")) {
		if r := (record{Pod: name.pod(), Path: filepath.Join(folder, targetName)}); r.name() == name {
			return s.detach(r)
		}
	}
	return s.forget(name)
}

// saveDriver keeps a CSIDriver for a boot with no API server.
func (s *store) saveDriver(name string, driver storagev1.CSIDriverSpec) error {
	if last, err := s.lastDriver(name); err == nil && equality.Semantic.DeepEqual(last, driver) {
		return nil
	}
	if err := os.MkdirAll(string(s.drivers), 0o700); err != nil {
		return err
	}
	return s.drivers.Save(types.UID(name), driver)
}

func (s *store) lastDriver(name string) (storagev1.CSIDriverSpec, error) {
	return s.drivers.Read(s.drivers.Path(types.UID(name)))
}
