package supervisor

import (
	"errors"
	"fmt"
	"path/filepath"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/provider/records"
)

// store is the folder that holds one file for each pod's record.
type store struct{ records.Folder[record] }

func newStore(stateDir string) store {
	return store{records.Folder[record](filepath.Join(stateDir, "pods"))}
}

// load reads every record. A damaged one is an error: guessing could run a pod twice.
func (s store) load() ([]*record, error) {
	paths, err := s.Open()
	if err != nil {
		return nil, err
	}
	var loaded []*record
	for _, path := range paths {
		if filepath.Ext(path) != records.Suffix {
			continue
		}
		r, err := s.readValid(path)
		if err != nil {
			return nil, fmt.Errorf("pod record %s is damaged: %w; nothing was changed: restore the file, "+
				"or move it away to have it rebuilt from the pod and its containers", path, err)
		}
		loaded = append(loaded, r)
	}
	return loaded, nil
}

func (s store) readValid(path string) (*record, error) {
	r, err := s.Read(path)
	if err != nil {
		return nil, err
	}
	if r.Pod == nil || filepath.Base(path) != string(r.Pod.UID)+records.Suffix || r.Containers == nil {
		return nil, errors.New("it does not describe the pod of its name")
	}
	for name, h := range r.Containers {
		if h == nil {
			return nil, fmt.Errorf("container %q has no history", name)
		}
	}
	return &r, nil
}

// saveSlim leaves out the pod's status and most of its metadata.
func (s store) saveSlim(r *record) error {
	slim := *r
	slim.Pod = &v1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: r.Pod.Namespace, Name: r.Pod.Name, UID: r.Pod.UID},
		Spec:       r.Pod.Spec,
	}
	if err := s.Save(r.Pod.UID, slim); err != nil {
		return fmt.Errorf("saving the pod's record: %w", err)
	}
	return nil
}
