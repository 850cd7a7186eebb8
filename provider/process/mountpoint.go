package process

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/provider/process/launch"
	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
)

// mountPointVariable has the meaning that it has in Kubernetes' host-process containers.
const mountPointVariable = "CONTAINER_SANDBOX_MOUNT_POINT"

// marker is an entry of the environment by which the container's processes can be found.
func (r *hostRuntime) marker(c supervisor.Container) string {
	// Release 7a2cbe8 left the links in the state directory's path, which a confined run may not see.
	if r.host.StateDir != r.layout.stateDir && r.layout.isOld(c.Pod.UID) {
		if running, err := launch.Load(r.taskFile(c)); err == nil {
			return running.Marker
		}
	}
	return mountPointVariable + "=" + r.mountPointOf(c)
}

// userFor is nil when the container runs as the agent's own user.
func (r *hostRuntime) userFor(c supervisor.Container) (*proc.User, error) {
	own, err := r.ensureSandbox(c.Pod)
	if err != nil || r.users == nil {
		return nil, err
	}
	user := containerUser(c.Pod, c.Spec, own)
	if user.UID == 0 && ptr.Deref(supervisor.Security(c.Pod, c.Spec).RunAsNonRoot, false) {
		return nil, supervisor.ConfigError(errors.New("container's runAsUser breaks non-root policy"))
	}
	if hasHostPath(c.Pod) {
		user.Groups = append(user.Groups, r.users.cacheGroup())
		err = r.users.checkCacheGroup(c.Pod.UID)
	}
	return user, err
}

// mounted is what one of a container's volume mounts gives it.
type mounted struct {
	// path is real. For a volume with files it is the whole volume, as updates replace what is in it.
	path     string
	readOnly bool
}

// makeMountPoint builds the container's folder while it is still the agent's, and then hands it over.
// It returns what each of the links leads to.
func (r *hostRuntime) makeMountPoint(c supervisor.Container, links []link, user *proc.User) ([]mounted, error) {
	if err := r.removeContainerFiles(c); err != nil {
		return nil, err
	}
	top, message := r.mountPointOf(c), r.messageFile(c)
	if err := errors.Join(os.Mkdir(top, 0o700), os.WriteFile(message, nil, 0o600)); err != nil {
		return nil, err
	}
	links, mounts := slices.Clone(links), make([]mounted, len(links))
	for i := range links {
		l := &links[i]
		if err := l.resolve(); err != nil {
			return nil, supervisor.ConfigError(fmt.Errorf("cannot mount at %s: %w", l.at, err))
		}
		mounts[i] = mounted{l.target(), l.readOnly}
		if l.hasFiles {
			mounts[i] = mounted{l.source, true}
		}
	}
	if err := checkReadOnly(links); err != nil {
		return nil, supervisor.ConfigError(err)
	}
	if err := placeLinks(top, append(slices.Clip(links), r.messageLink(c))); err != nil {
		return nil, supervisor.ConfigError(err)
	}
	if err := makeWorkingDir(top, c.Spec.WorkingDir, links); err != nil {
		return nil, supervisor.ConfigError(fmt.Errorf("workingDir: %w", err))
	}
	if user == nil {
		return mounts, nil
	}
	return mounts, errors.Join(os.Chown(message, int(user.UID), int(user.GID)), os.Chown(top, int(user.UID), int(user.GID)))
}

func (r *hostRuntime) removeContainerFiles(c supervisor.Container) error {
	// A process that escaped may still be writing there. Moved aside, the folder
	// holds up no restart, and goes with the sandbox at the latest.
	top := r.mountPointOf(c)
	aside := filepath.Join(filepath.Dir(top), "."+rand.Text())
	if err := os.Rename(top, aside); err == nil {
		_ = removeTree(aside)
	} else if !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	tasks, task := filepath.Split(r.taskFile(c))
	entries, err := os.ReadDir(tasks)
	errs := []error{ignore(fs.ErrNotExist, err), os.RemoveAll(r.messageFile(c))}
	for _, entry := range entries {
		if strings.HasPrefix(entry.Name()+".", task+".") {
			errs = append(errs, os.RemoveAll(filepath.Join(tasks, entry.Name())))
		}
	}
	return errors.Join(errs...)
}
