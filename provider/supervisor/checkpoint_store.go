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
	// damagedSuffix is added to the name of a checkpoint that is set aside.
	damagedSuffix = ".damaged"
	// ReasonDamagedRecord is that of the event for any damaged record of a pod, a runtime's own included.
	ReasonDamagedRecord = "DamagedRecord"
)

// checkpointStore is the folder that holds one file for each pod's checkpoint.
type checkpointStore struct{ records.Folder[podCheckpoint] }

func newCheckpointStore(stateDir string) checkpointStore {
	return checkpointStore{records.Folder[podCheckpoint](filepath.Join(stateDir, "pods"))}
}

// load reads every checkpoint, and sets aside those that are damaged. It also returns the
// pods that have a damaged checkpoint and no other.
func (s checkpointStore) load(log *slog.Logger) (loaded []*podCheckpoint, damaged []types.UID, err error) {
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
			c, err := s.readValid(path)
			if err == nil {
				loaded = append(loaded, c)
				continue
			}
			log.Error("a pod's record is damaged; it will be rebuilt from the pod and its containers", "path", path, "error", err)
			if err := errors.Join(os.RemoveAll(path+damagedSuffix), os.Rename(path, path+damagedSuffix)); err != nil {
				log.Error("cannot set the damaged record aside", "error", err)
			}
		}
		unrecorded.Insert(types.UID(uid))
	}
	for _, c := range loaded {
		unrecorded.Delete(c.Pod.UID)
	}
	return loaded, unrecorded.UnsortedList(), nil
}

// damagedPath returns where the pod's damaged checkpoint is, if it has one.
func (s checkpointStore) damagedPath(uid types.UID) (path string, found bool) {
	path = s.Path(uid) + damagedSuffix
	_, err := os.Lstat(path)
	return path, err == nil
}

func (s checkpointStore) remove(uid types.UID) error {
	return errors.Join(os.RemoveAll(s.Path(uid)+damagedSuffix), s.Remove(uid))
}

func (s checkpointStore) readValid(path string) (*podCheckpoint, error) {
	c, err := s.Read(path)
	if err != nil {
		return nil, err
	}
	if c.Pod == nil || filepath.Base(path) != string(c.Pod.UID)+records.Suffix || c.Containers == nil {
		return nil, errors.New("it does not describe the pod of its name")
	}
	for name, h := range c.Containers {
		if h == nil {
			return nil, fmt.Errorf("container %q has no history", name)
		}
	}
	return &c, nil
}

// save leaves out the parts of the pod's status and metadata that no restart depends on.
func (s checkpointStore) save(c *podCheckpoint) error {
	slim := *c
	slim.Pod = &v1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: c.Pod.Namespace, Name: c.Pod.Name, UID: c.Pod.UID},
		Spec:       c.Pod.Spec,
		Status:     v1.PodStatus{StartTime: c.Pod.Status.StartTime},
	}
	for key, value := range c.Pod.Annotations {
		if strings.HasPrefix(key, v1.DeprecatedAppArmorBetaContainerAnnotationKeyPrefix) {
			metav1.SetMetaDataAnnotation(&slim.Pod.ObjectMeta, key, value)
		}
	}
	if err := s.Save(c.Pod.UID, slim); err != nil {
		return fmt.Errorf("saving the pod's record: %w", err)
	}
	return nil
}
