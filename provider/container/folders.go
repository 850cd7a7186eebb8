//go:build linux

package container

import (
	"os"
	"path/filepath"

	"k8s.io/apimachinery/pkg/types"
)

// sandbox is a pod's two folders. Containers see only what is mounted from them.
type sandbox struct {
	run, disk string
}

func (r *ociRuntime) sandbox(uid types.UID) sandbox {
	return sandbox{run: filepath.Join(r.runDir, "pods", string(uid)), disk: filepath.Join(r.diskDir, string(uid))}
}

func (s sandbox) shm() string             { return filepath.Join(s.run, "shm") }
func (s sandbox) bundles() string         { return filepath.Join(s.run, "containers") }
func (s sandbox) bundle(id string) string { return filepath.Join(s.bundles(), id) }
func (s sandbox) started() string         { return filepath.Join(s.run, "started") }

// volume is the volume's folder, or a link to where it really is.
func (s sandbox) volume(name string) string { return filepath.Join(s.run, "volumes", name) }

// Containers can write to these, so they are not on the tmpfs.
func (s sandbox) emptyDirs() string        { return filepath.Join(s.disk, "volumes") }
func (s sandbox) etc(name string) string   { return filepath.Join(s.disk, "etc", name) }
func (s sandbox) message(id string) string { return filepath.Join(s.disk, "messages", id) }

// make starts with the folder on disk, by which Sandboxes finds a pod.
func (s sandbox) make() error {
	for _, dir := range []string{s.etc(""), s.message(""), s.volume("")} {
		if err := os.MkdirAll(dir, 0o700); err != nil {
			return err
		}
	}
	return nil
}
