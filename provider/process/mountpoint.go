package process

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"

	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/provider/keeper"
	"github.com/vkubelet/vkubelet/provider/supervisor"
)

// mountPointVariable has the meaning that it has in Kubernetes' host-process containers.
const mountPointVariable = "CONTAINER_SANDBOX_MOUNT_POINT"

func (r *hostRuntime) mountPointOf(c supervisor.Container) string {
	return r.sandbox(c.Pod).path(containersDir, c.Spec.Name)
}

// marker is an entry of the environment by which the container's processes can be found.
func (r *hostRuntime) marker(c supervisor.Container) string {
	return mountPointVariable + "=" + r.mountPointOf(c)
}

// taskFile says how the container is launched. It holds the values of Secrets.
func (r *hostRuntime) taskFile(c supervisor.Container) string {
	return r.sandbox(c.Pod).path(tasksDir, c.Spec.Name+".gob")
}

func (r *hostRuntime) messageFile(c supervisor.Container) string {
	return r.sandbox(c.Pod).path(messagesDir, c.Spec.Name)
}

// userFor is nil when the container runs as the agent's own user.
func (r *hostRuntime) userFor(c supervisor.Container) (*keeper.User, error) {
	own, err := r.ensureSandbox(c.Pod)
	if err != nil || r.users == nil {
		return nil, err
	}
	user := containerUser(c.Pod, c.Spec, own)
	if user.UID == 0 && ptr.Deref(supervisor.Security(c.Pod, c.Spec).RunAsNonRoot, false) {
		return nil, supervisor.ConfigError(errors.New("container's runAsUser breaks non-root policy"))
	}
	return user, nil
}

// makeMountPoint builds the container's folder while it is still the agent's, and then hands it over.
func (r *hostRuntime) makeMountPoint(c supervisor.Container, links []link, user *keeper.User) error {
	if err := r.removeContainerFiles(c); err != nil {
		return err
	}
	top, message := r.mountPointOf(c), r.messageFile(c)
	if err := errors.Join(os.Mkdir(top, 0o700), os.WriteFile(message, nil, 0o600)); err != nil {
		return err
	}
	if err := placeLinks(top, append(slices.Clip(links), messageLink(r.sandbox(c.Pod), c.Spec))); err != nil {
		return supervisor.ConfigError(err)
	}
	if err := makeWorkingDir(top, c.Spec.WorkingDir, links); err != nil {
		return supervisor.ConfigError(fmt.Errorf("workingDir: %w", err))
	}
	if user == nil {
		return nil
	}
	return errors.Join(os.Chown(message, int(user.UID), int(user.GID)), os.Chown(top, int(user.UID), int(user.GID)))
}

func (r *hostRuntime) removeContainerFiles(c supervisor.Container) error {
	// A process that escaped may still be writing there. Moved aside, the folder
	// holds up no restart, and goes with the sandbox at the latest.
	aside := r.sandbox(c.Pod).path(containersDir, "."+rand.Text())
	if err := os.Rename(r.mountPointOf(c), aside); err == nil {
		_ = removeTree(aside)
	} else if !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return errors.Join(os.RemoveAll(r.messageFile(c)), os.RemoveAll(r.taskFile(c)))
}
