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
)

const longestFileName = 255

// fit shortens a pod's name where a file name could not hold it beside the rest.
func fit(podName, rest string) string { return podName[:min(len(podName), longestFileName-len(rest))] }

// LogDir is in the kubelet's layout, from which log shippers learn whose log it is.
func (r *ociRuntime) LogDir(pod *v1.Pod) string {
	before, after := pod.Namespace+"_", "_"+string(pod.UID)
	return filepath.Join(r.options.LogDir, before+fit(pod.Name, before+after)+after)
}

func (r *ociRuntime) logLinks() string {
	return filepath.Join(filepath.Dir(r.options.LogDir), "containers")
}

// linkLog adds the link that other shippers go by.
func (r *ociRuntime) linkLog(request supervisor.Request) error {
	if err := os.MkdirAll(r.logLinks(), 0o755); err != nil {
		return err
	}
	if request.Restarts > 0 {
		if err := r.pruneLogLinks(request.Pod, filepath.Dir(request.LogPath)); err != nil {
			return err
		}
	}
	rest := fmt.Sprintf("_%s_%s-%s.log", request.Pod.Namespace, request.Spec.Name, request.ContainerID)
	err := os.Symlink(request.LogPath, filepath.Join(r.logLinks(), fit(request.Pod.Name, rest)+rest))
	if errors.Is(err, fs.ErrExist) {
		return nil
	}
	return err
}

func (r *ociRuntime) RemoveLogs(pod *v1.Pod) error {
	dir := r.LogDir(pod)
	if pod.Name == "" {
		found, err := fs.Glob(os.DirFS(r.options.LogDir), "*_"+string(pod.UID))
		if err != nil || len(found) == 0 {
			return err
		}
		dir = filepath.Join(r.options.LogDir, found[0])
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
		if target, _ := os.Readlink(link); isWithin(target, dir) && !exists(target) {
			err = errors.Join(err, os.RemoveAll(link))
		}
	}
	return err
}
