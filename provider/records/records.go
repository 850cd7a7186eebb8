// Package records keeps one file of JSON for each pod, in a folder of the state directory.
package records

import (
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/google/renameio/v2"
	"k8s.io/apimachinery/pkg/types"
)

// Suffix ends the name of every record.
const Suffix = ".json"

// Folder is the path of a folder whose records have the type R.
type Folder[R any] string

// Path is where the pod's record is kept.
func (f Folder[R]) Path(uid types.UID) string { return filepath.Join(string(f), string(uid)+Suffix) }

// Open creates the folder, removes the temporary files of interrupted Saves, and returns
// the paths of the other entries. It must not run at the same time as a Save.
func (f Folder[R]) Open() ([]string, error) {
	if err := os.MkdirAll(string(f), 0o700); err != nil {
		return nil, err
	}
	entries, err := os.ReadDir(string(f))
	if err != nil {
		return nil, err
	}
	var paths []string
	for _, entry := range entries {
		path := filepath.Join(string(f), entry.Name())
		if !strings.HasPrefix(entry.Name(), ".") {
			paths = append(paths, path)
		} else if err := os.RemoveAll(path); err != nil {
			return nil, err
		}
	}
	return paths, nil
}

// Read decodes a file. The caller checks that the record is valid.
func (Folder[R]) Read(path string) (record R, err error) {
	data, err := os.ReadFile(path)
	if err == nil {
		err = json.Unmarshal(data, &record)
	}
	return record, err
}

// Save replaces the pod's record, so that a crash leaves either the old one or the new.
func (f Folder[R]) Save(uid types.UID, record R) error {
	data, err := json.Marshal(record)
	if err != nil {
		return err
	}
	return renameio.WriteFile(f.Path(uid), data, 0o600, renameio.WithTempDir(string(f)))
}

// Remove deletes the pod's record, if it has one.
func (f Folder[R]) Remove(uid types.UID) error {
	if err := os.Remove(f.Path(uid)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// SyncFolder makes the renames and removals so far in a folder survive a power cut.
func SyncFolder(path string) error {
	folder, err := os.Open(path)
	if err != nil {
		return err
	}
	defer folder.Close()
	return folder.Sync()
}
