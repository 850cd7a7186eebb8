package devices

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider/records"
)

// catalog is a folder with a file for each resource that has a plugin, such as nvidia.com/gpu. It makes
// a pod wait for a plugin that is late. The file holds only the last capacity, so damage costs no more.
type catalog string

func (c catalog) path(name v1.ResourceName) string { return filepath.Join(string(c), string(name)) }

func (c catalog) read() map[v1.ResourceName]int {
	capacities := map[v1.ResourceName]int{}
	files, _ := fs.Glob(os.DirFS(string(c)), "*/*") // only a bad pattern is an error
	for _, file := range files {
		if name := v1.ResourceName(file); isExtended(name) {
			text, _ := os.ReadFile(c.path(name))
			capacity, _ := strconv.Atoi(string(text))
			capacities[name] = max(capacity, 0)
		}
	}
	return capacities
}

// add makes sure that the resource is known after a power cut.
func (c catalog) add(name v1.ResourceName) error {
	if _, err := os.Lstat(c.path(name)); err == nil {
		return nil
	}
	domain, parent := filepath.Dir(c.path(name)), filepath.Dir(string(c))
	if err := errors.Join(os.MkdirAll(domain, 0o700), c.setCapacity(name, 0)); err != nil {
		return err
	}
	return errors.Join(records.SyncFolder(domain), records.SyncFolder(string(c)), records.SyncFolder(parent), records.SyncFolder(filepath.Dir(parent)))
}

func (c catalog) setCapacity(name v1.ResourceName, capacity int) error {
	return os.WriteFile(c.path(name), []byte(strconv.Itoa(capacity)), 0o600)
}

func (c catalog) remove(name v1.ResourceName) error {
	err := os.RemoveAll(c.path(name))
	_ = os.Remove(filepath.Dir(c.path(name))) // the domain may have other resources
	return err
}
