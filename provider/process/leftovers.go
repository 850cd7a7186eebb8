package process

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/vkubelet/vkubelet/provider/supervisor/hostpath"
	"github.com/vkubelet/vkubelet/provider/supervisor/storage"
	"github.com/vkubelet/vkubelet/provider/supervisor/volume"
)

// A root agent's pods write to the host's own /tmp and /dev/shm, where a file's owner identifies its pod.

const sharedMemoryDir = "/dev/shm"

// ownedIn lists the entries of these folders that belong to the pod's own UID, if it has one.
// A folder that is an allowed hostPath is left out, as its files are meant to outlast a pod.
func (r *hostRuntime) ownedIn(pod types.UID, dirs ...string) (paths []string) {
	owner, assigned := r.podUser(pod)
	if !assigned {
		return nil
	}
	for _, dir := range dirs {
		if !slices.ContainsFunc(r.settings.AllowedHostPaths, func(allowed string) bool { return volume.Within(dir, filepath.Clean(allowed)) }) {
			paths = append(paths, storage.OwnedBy(owner, dir)...)
		}
	}
	return paths
}

// removeLeftovers frees the memory that a pod's own IPC namespace would take with it. Files in
// /tmp stay, since a user may still want them. A failure must not keep the pod from ending.
func (r *hostRuntime) removeLeftovers(pod types.UID) {
	if err := errors.Join(r.removeRecordedIPC(pod), r.removeOwnedIPC(pod)); err != nil {
		r.host.Log.Warn("could not remove all that a pod left on the host", "uid", pod, "error", err)
	}
}

// removeRecordedIPC is for a confined pod, whose launchers have recorded its System V objects.
func (r *hostRuntime) removeRecordedIPC(pod types.UID) error {
	dir := r.layout.ipcNotes(pod)
	notes, err := os.ReadDir(dir)
	if len(notes) == 0 {
		return ignore(fs.ErrNotExist, err)
	}
	noted := sets.New[ipcObject]()
	for _, note := range notes {
		kind, _, _ := strings.Cut(note.Name(), "-")
		id, _ := os.ReadFile(filepath.Join(dir, note.Name()))
		noted.Insert(ipcObject{kind, string(id)})
	}
	return removeIPC(uint32(r.agent.uid), noted.Has)
}

// ipcObject names a System V object as /proc/sysvipc does.
type ipcObject struct{ kind, id string }

// removeOwnedIPC is for a pod with a user of its own.
func (r *hostRuntime) removeOwnedIPC(pod types.UID) error {
	owner, assigned := r.podUser(pod)
	// Release 7a2cbe8 left such files in place, and a pod that it started may rely on that.
	if !assigned || r.layout.hasOldLayout(pod) {
		return nil
	}
	failure := removeIPC(owner, func(ipcObject) bool { return true })
	for _, path := range r.ownedIn(pod, sharedMemoryDir, "/dev/mqueue") {
		dir, err := os.Open(filepath.Dir(path))
		if err == nil {
			err = removeOwned(dir, filepath.Base(path), owner)
			dir.Close()
		}
		if err != nil {
			failure = err
		}
	}
	return failure
}

// removeOwned keeps other users' files, and the folders that hold them.
func removeOwned(parent *os.File, name string, owner uint32) error {
	var stat unix.Stat_t
	if err := unix.Fstatat(int(parent.Fd()), name, &stat, unix.AT_SYMLINK_NOFOLLOW); err != nil || stat.Uid != owner {
		return ignore(fs.ErrNotExist, err)
	}
	if stat.Mode&unix.S_IFMT != unix.S_IFDIR {
		return unix.Unlinkat(int(parent.Fd()), name, 0)
	}
	dir, err := hostpath.OpenAt(parent, name, unix.O_DIRECTORY)
	if err != nil {
		return err
	}
	defer dir.Close()
	names, failure := dir.Readdirnames(-1)
	for _, name := range names {
		if err := removeOwned(dir, name, owner); err != nil {
			failure = err
		}
	}
	return errors.Join(failure, ignore(unix.ENOTEMPTY, unix.Unlinkat(int(parent.Fd()), name, unix.AT_REMOVEDIR)))
}
