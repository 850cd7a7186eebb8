package pods

import (
	"encoding/json"
	"errors"
	"strconv"
	"sync"
	"sync/atomic"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/strategicpatch"
	"k8s.io/apimachinery/pkg/util/uuid"
	"k8s.io/client-go/kubernetes/fake"
	clienttesting "k8s.io/client-go/testing"
)

// server is a store of pods that honours versions and preconditions.
type server struct {
	*fake.Clientset

	mu      sync.Mutex
	version int
	// history holds each status that a patch left.
	history []v1.PodStatus
	// intercept may fail a status write, or change the pod just before it.
	intercept func(next *v1.Pod) error
	// starting has deletions answered as by a server whose admission has yet to list the pods.
	starting atomic.Bool
}

func newServer() *server {
	s := &server{Clientset: fake.NewClientset()}
	s.PrependReactor("patch", "pods", func(action clienttesting.Action) (bool, runtime.Object, error) {
		pod, err := s.patch(action.(clienttesting.PatchAction))
		return true, pod, err
	})
	s.PrependReactor("create", "pods", func(action clienttesting.Action) (bool, runtime.Object, error) {
		pod := action.(clienttesting.CreateAction).GetObject().(*v1.Pod).DeepCopy()
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.get(pod.Namespace, pod.Name) != nil {
			return true, nil, apierrors.NewAlreadyExists(v1.Resource("pods"), pod.Name)
		}
		pod.UID, pod.Status.Phase = uuid.NewUUID(), v1.PodPending
		return true, pod, s.put(pod)
	})
	s.PrependReactor("delete", "pods", func(action clienttesting.Action) (bool, runtime.Object, error) {
		request := action.(clienttesting.DeleteAction)
		if s.starting.Load() {
			return true, nil, apierrors.NewNotFound(v1.Resource("pods"), request.GetName())
		}
		if pod := s.get(request.GetNamespace(), request.GetName()); pod != nil && pod.UID != *request.GetDeleteOptions().Preconditions.UID {
			return true, nil, apierrors.NewConflict(v1.Resource("pods"), pod.Name, errors.New("another UID"))
		}
		return false, nil, nil
	})
	return s
}

func (s *server) get(namespace, name string) *v1.Pod {
	object, err := s.Tracker().Get(v1.SchemeGroupVersion.WithResource("pods"), namespace, name)
	if err != nil {
		return nil
	}
	return object.(*v1.Pod)
}

// put needs s.mu.
func (s *server) put(pod *v1.Pod) error {
	s.version++
	pod.ResourceVersion = strconv.Itoa(s.version)
	if s.get(pod.Namespace, pod.Name) == nil {
		return s.Tracker().Add(pod)
	}
	return s.Tracker().Update(v1.SchemeGroupVersion.WithResource("pods"), pod, pod.Namespace)
}

func (s *server) patch(action clienttesting.PatchAction) (*v1.Pod, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	old := s.get(action.GetNamespace(), action.GetName())
	if old == nil {
		return nil, apierrors.NewNotFound(v1.Resource("pods"), action.GetName())
	}
	text, err := json.Marshal(old)
	if err != nil {
		return nil, err
	}
	if text, err = strategicpatch.StrategicMergePatch(text, action.GetPatch(), old); err != nil {
		return nil, err
	}
	pod := &v1.Pod{}
	if err := json.Unmarshal(text, pod); err != nil {
		return nil, err
	}
	if s.intercept != nil {
		if err := s.intercept(pod); err != nil {
			return nil, err
		}
	}
	if old = s.get(old.Namespace, old.Name); pod.ResourceVersion != old.ResourceVersion || pod.UID != old.UID {
		return nil, apierrors.NewConflict(v1.Resource("pods"), pod.Name, errors.New("stale"))
	}
	s.history = append(s.history, *pod.Status.DeepCopy())
	return pod, s.put(pod)
}

func (s *server) onWrite(intercept func(*v1.Pod) error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.intercept = intercept
}

func (s *server) writes() []v1.PodStatus {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.history
}
