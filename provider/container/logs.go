//go:build linux

package container

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/crilog"
	"github.com/vkubelet/vkubelet/provider/supervisor/volume"
)

const maxFileName = 255

// truncatePodName shortens a pod's name so that it fits in one file name together with rest.
func truncatePodName(podName, rest string) string {
	return podName[:min(len(podName), maxFileName-len(rest))]
}

// LogDir follows the kubelet's layout, from which log shippers read the pod's namespace, name and UID.
func (r *ociRuntime) LogDir(pod *v1.Pod) string {
	before, after := pod.Namespace+"_", "_"+string(pod.UID)
	return filepath.Join(string(r.settings.LogDir), before+truncatePodName(pod.Name, before+after)+after)
}

func (r *ociRuntime) logLinks() string {
	return filepath.Join(filepath.Dir(string(r.settings.LogDir)), "containers")
}

func (r *ociRuntime) logLink(pod *v1.Pod, container string, attempt int32) string {
	rest := fmt.Sprintf("_%s_%s-%s.log", pod.Namespace, container, supervisor.LogID(pod.UID, container, attempt))
	return filepath.Join(r.logLinks(), truncatePodName(pod.Name, rest)+rest)
}

// linkLog adds the link in /var/log/containers, which many log shippers read instead.
func (r *ociRuntime) linkLog(request supervisor.Request) error {
	if err := os.MkdirAll(r.logLinks(), 0o755); err != nil {
		return err
	}
	// Only this run's log and the one before are kept. The first release removed links one run late.
	for attempt := max(request.Restarts-3, 0); attempt <= request.Restarts-2; attempt++ {
		if err := os.RemoveAll(r.logLink(request.Pod, request.Spec.Name, attempt)); err != nil {
			return err
		}
	}
	err := os.Symlink(request.LogPath, r.logLink(request.Pod, request.Spec.Name, request.Restarts))
	if errors.Is(err, fs.ErrExist) {
		return nil
	}
	return err
}

func (r *ociRuntime) removeDeadLog(log supervisor.DeadLog) error {
	if err := errors.Join(os.RemoveAll(r.logLink(log.Pod, log.Container, log.Attempt)), crilog.Remove(log.Path)); err != nil {
		return err
	}
	// A folder stays while it holds another log. In a pod that goes on, the keeper may be about to use it.
	if log.PodFinished && os.Remove(filepath.Dir(log.Path)) == nil {
		_ = os.Remove(r.LogDir(log.Pod))
	}
	return nil
}

func (r *ociRuntime) RemoveLogs(pod *v1.Pod) error {
	dir := r.LogDir(pod)
	if pod.Name == "" {
		found, err := fs.Glob(os.DirFS(string(r.settings.LogDir)), "*_"+string(pod.UID))
		if err != nil || len(found) == 0 {
			return err
		}
		dir = filepath.Join(string(r.settings.LogDir), found[0])
	}
	if err := os.RemoveAll(dir); err != nil {
		return err
	}
	return r.pruneLogLinks(pod, dir)
}

// pruneLogLinks removes the pod's links to logs under dir that are gone.
func (r *ociRuntime) pruneLogLinks(pod *v1.Pod, dir string) error {
	entries, err := os.ReadDir(r.logLinks())
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	for _, entry := range entries {
		if name, _, _ := strings.Cut(entry.Name(), "_"); pod.Name != "" && !strings.HasPrefix(pod.Name, name) {
			continue
		}
		link := filepath.Join(r.logLinks(), entry.Name())
		if target, _ := os.Readlink(link); volume.Within(target, dir) && !exists(target) {
			err = errors.Join(err, os.RemoveAll(link))
		}
	}
	return err
}
