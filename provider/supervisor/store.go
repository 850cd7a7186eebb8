package supervisor

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/google/renameio/v2"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

// store is the folder that holds one file for each pod's record.
type store string

const recordSuffix = ".json"

func (s store) path(uid types.UID) string { return filepath.Join(string(s), string(uid)+recordSuffix) }

// load reads every record. A damaged one is an error: guessing could run a pod twice.
func (s store) load() ([]*record, error) {
	if err := os.MkdirAll(string(s), 0o700); err != nil {
		return nil, err
	}
	entries, err := os.ReadDir(string(s))
	if err != nil {
		return nil, err
	}
	var records []*record
	for _, entry := range entries {
		path := filepath.Join(string(s), entry.Name())
		if strings.HasPrefix(entry.Name(), ".") {
			// The remains of an interrupted save.
			if err := os.RemoveAll(path); err != nil {
				return nil, err
			}
			continue
		}
		uid, isRecord := strings.CutSuffix(entry.Name(), recordSuffix)
		if !isRecord {
			continue
		}
		r, err := readRecord(path, types.UID(uid))
		if err != nil {
			return nil, fmt.Errorf("pod record %s is damaged: %w; nothing was changed: restore the file, "+
				"or move it away to have it rebuilt from the pod and its containers", path, err)
		}
		records = append(records, r)
	}
	return records, nil
}

func readRecord(path string, uid types.UID) (*record, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	var r record
	if err := json.Unmarshal(data, &r); err != nil {
		return nil, err
	}
	if r.Pod == nil || r.Pod.UID != uid || r.Containers == nil {
		return nil, errors.New("it does not describe the pod of its name")
	}
	for name, h := range r.Containers {
		if h == nil {
			return nil, fmt.Errorf("container %q has no history", name)
		}
	}
	return &r, nil
}

func (s store) save(r *record) error {
	slim := *r
	slim.Pod = &v1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: r.Pod.Namespace, Name: r.Pod.Name, UID: r.Pod.UID},
		Spec:       r.Pod.Spec,
	}
	data, err := json.Marshal(slim)
	if err != nil {
		return err
	}
	if err := renameio.WriteFile(s.path(r.Pod.UID), data, 0o600, renameio.WithTempDir(string(s))); err != nil {
		return fmt.Errorf("saving the pod's record: %w", err)
	}
	return nil
}

func (s store) remove(uid types.UID) error {
	if err := os.Remove(s.path(uid)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}
