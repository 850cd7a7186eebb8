package process

import (
	"crypto/sha256"
	"encoding/base32"
	"os"
	"path/filepath"
	"slices"
	"strconv"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/podspec"
	"github.com/vkubelet/vkubelet/provider/supervisor"
)

// A pod has three folders. Only the agent may write to them, and to the folders that lead on to
// a volume or a file, so a pod cannot redirect a path that a root agent goes on to use.
//
//	<state>/sandboxes/<uid>/    the pod's user, termination messages and caches
//	<state>/p/<hash>/           mount points, volumes on disk, tmp
//	<tmpfs>/vkubelet-*/<uid>/   volumes with Secrets, task files, shm
//
// A pod that release 7a2cbe8 started has the old layout, with its volumes, mount points and task files
// in the first folder.
const (
	// shortDir and the names in it are short, as a Unix socket's path must fit in about 100 bytes.
	shortDir    = "p"
	volumesDir  = "v"        // one folder a volume, by its index
	messagesDir = "messages" // each container's termination message
	cachesDir   = "caches"   // a link to each hostPath that the pod shares with others
	tasksDir    = "tasks"    // how each container was launched, for exec

	oldVolumesDir, oldContainersDir = "volumes", "containers"
)

// layout says where the agent keeps its pods' files.
type layout struct {
	// stateDir is real: it has no symbolic link on the way. So is every path made from it.
	stateDir string
	memory   *memoryFolder
}

func openLayout(host provider.Host, runtimeDir string) (layout, error) {
	stateDir, err := filepath.EvalSymlinks(host.StateDir)
	if err != nil {
		return layout{}, err
	}
	places := func() []string { return tmpfsPlaces(runtimeDir) }
	return layout{stateDir, openMemoryFolder(stateDir, places, host.Log)}, makeDir(filepath.Join(stateDir, shortDir), 0o711)
}

// sandbox is the first of a pod's folders. It is made before the others, and removed after them.
type sandbox string

func (s sandbox) path(parts ...string) string {
	return filepath.Join(append([]string{string(s)}, parts...)...)
}

func (l layout) sandbox(pod types.UID) sandbox {
	return sandbox(filepath.Join(l.stateDir, "sandboxes", string(pod)))
}

func (l layout) onDisk(pod types.UID) string {
	return filepath.Join(l.stateDir, shortDir, shortHash(string(pod), 10))
}

func (l layout) inMemory(pod types.UID) string { return filepath.Join(l.memory.path(), string(pod)) }

// ipcNotes is in memory, so that it ends with the boot whose IDs it holds.
func (l layout) ipcNotes(pod types.UID) string { return filepath.Join(l.inMemory(pod), "ipc") }

// hasOldLayout reports whether the pod has the old layout.
func (l layout) hasOldLayout(pod types.UID) bool {
	_, err := os.Lstat(l.sandbox(pod).path(oldContainersDir))
	return err == nil
}

func (l layout) tasks(pod types.UID) string {
	if l.hasOldLayout(pod) {
		return l.sandbox(pod).path(tasksDir)
	}
	return filepath.Join(l.inMemory(pod), tasksDir)
}

// shortHash has five bits a character, and no capitals, which macOS would not tell apart.
func shortHash(text string, length int) string {
	sum := sha256.Sum256([]byte(text))
	return base32.NewEncoding("abcdefghijklmnopqrstuvwxyz234567").EncodeToString(sum[:])[:length]
}

// ownFolders are the real paths of the folders that hold the agent's and all its pods' files.
// The second exists while any sandbox does, and may have another name afterwards.
func (r *hostRuntime) ownFolders() []string {
	return []string{r.layout.stateDir, r.layout.memory.path()}
}

// mountPointOf is the folder that holds links to the container's volumes. It is made anew for each run.
func (r *hostRuntime) mountPointOf(c supervisor.Container) string {
	if r.layout.hasOldLayout(c.Pod.UID) {
		return r.layout.sandbox(c.Pod.UID).path(oldContainersDir, c.Spec.Name)
	}
	return filepath.Join(r.layout.onDisk(c.Pod.UID), shortHash(c.Spec.Name, 7))
}

// taskFile says how the container is launched. It holds the values of Secrets. Files whose
// names add a dot and more to it are removed with it.
func (r *hostRuntime) taskFile(c supervisor.Container) string {
	return filepath.Join(r.layout.tasks(c.Pod.UID), c.Spec.Name+".gob")
}

// lastTaskFile is the task file of the container's last run that has ended. It is in memory
// in either layout.
func (r *hostRuntime) lastTaskFile(c supervisor.Container) string {
	return filepath.Join(r.layout.inMemory(c.Pod.UID), tasksDir, c.Spec.Name+".last")
}

func (r *hostRuntime) messageFile(c supervisor.Container) string {
	return r.layout.sandbox(c.Pod.UID).path(messagesDir, c.Spec.Name)
}

// volumeDir is the real folder of any volume but a hostPath.
func (r *hostRuntime) volumeDir(pod *v1.Pod, name string) string {
	if r.layout.hasOldLayout(pod.UID) {
		return r.layout.sandbox(pod.UID).path(oldVolumesDir, name)
	}
	i := slices.IndexFunc(pod.Spec.Volumes, func(v v1.Volume) bool { return v.Name == name })
	spec := podspec.Volume(pod, name)
	if holdsSecrets(spec) {
		return filepath.Join(r.layout.inMemory(pod.UID), volumesDir, strconv.Itoa(i))
	}
	return filepath.Join(r.layout.onDisk(pod.UID), volumesDir, strconv.Itoa(i))
}

func holdsSecrets(volume *v1.Volume) bool {
	return volume.Secret != nil || volume.Projected != nil && slices.ContainsFunc(volume.Projected.Sources,
		func(source v1.VolumeProjection) bool { return source.ConfigMap == nil && source.DownwardAPI == nil })
}

// scratchDirs are a pod's own stand-ins for /tmp and /dev/shm.
type scratchDirs struct{ tmp, shm string }

func (r *hostRuntime) scratch(pod *v1.Pod) scratchDirs {
	return scratchDirs{tmp: filepath.Join(r.layout.onDisk(pod.UID), "tmp"), shm: filepath.Join(r.layout.inMemory(pod.UID), "shm")}
}
