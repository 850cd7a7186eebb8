package supervisor

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/vkubelet/vkubelet/provider/records"
)

const (
	// damagedSuffix is added to the name of a record that is set aside.
	damagedSuffix = ".damaged"
	// ReasonDamagedRecord is that of the event for any damaged record of a pod, a runtime's own included.
	ReasonDamagedRecord = "DamagedRecord"
)

// store is the folder that holds one file for each pod's record.
type store struct{ records.Folder[record] }

func newStore(stateDir string) store {
	return store{records.Folder[record](filepath.Join(stateDir, "pods"))}
}

// load reads every record, and sets aside those that are damaged. It also returns the
// pods that have a damaged record and no other.
func (s store) load(log *slog.Logger) (loaded []*record, damaged []types.UID, err error) {
	paths, err := s.Open()
	if err != nil {
		return nil, nil, err
	}
	unrecorded := sets.New[types.UID]()
	for _, path := range paths {
		name, wasSetAside := strings.CutSuffix(filepath.Base(path), damagedSuffix)
		uid, isRecord := strings.CutSuffix(name, records.Suffix)
		if !isRecord || len(validation.IsDNS1123Subdomain(uid)) > 0 {
			continue
		}
		if !wasSetAside {
			r, err := s.readValid(path)
			if err == nil {
				loaded = append(loaded, r)
				continue
			}
			log.Error("a pod's record is damaged; it will be rebuilt from the pod and its containers", "path", path, "error", err)
			if err := errors.Join(os.RemoveAll(path+damagedSuffix), os.Rename(path, path+damagedSuffix)); err != nil {
				log.Error("cannot set the damaged record aside", "error", err)
			}
		}
		unrecorded.Insert(types.UID(uid))
	}
	for _, r := range loaded {
		unrecorded.Delete(r.Pod.UID)
	}
	return loaded, unrecorded.UnsortedList(), nil
}

// setAside returns where the pod's damaged record is, if it has one.
func (s store) setAside(uid types.UID) (path string, found bool) {
	path = s.Path(uid) + damagedSuffix
	_, err := os.Lstat(path)
	return path, err == nil
}

func (s store) remove(uid types.UID) error {
	return errors.Join(os.RemoveAll(s.Path(uid)+damagedSuffix), s.Remove(uid))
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
