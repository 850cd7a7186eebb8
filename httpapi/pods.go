package httpapi

import (
	"net/http"
	"slices"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/podspec"
)

func (k *kubelet) pods(w http.ResponseWriter, _ *http.Request) error {
	list := newPodList()
	for _, pod := range k.Pods.Pods() {
		list.Items = append(list.Items, *pod)
	}
	return writeJSON(w, list)
}

// runningPods lists the pods that have a sandbox or a running container. Like the kubelet,
// it gives only what a runtime knows: each pod's identity, and the containers that run.
func (k *kubelet) runningPods(w http.ResponseWriter, _ *http.Request) error {
	list := newPodList()
	for _, pod := range k.Pods.Pods() {
		running := v1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: pod.Namespace, Name: pod.Name, UID: pod.UID}}
		for _, status := range containerStatuses(pod) {
			if status.State.Running != nil {
				running.Spec.Containers = append(running.Spec.Containers, v1.Container{Name: status.Name, Image: status.Image})
			}
		}
		if isRunning(pod) {
			list.Items = append(list.Items, running)
		}
	}
	return writeJSON(w, list)
}

func isRunning(pod *v1.Pod) bool {
	hasSandbox := slices.ContainsFunc(pod.Status.Conditions, func(c v1.PodCondition) bool {
		return c.Type == v1.PodReadyToStartContainers && c.Status == v1.ConditionTrue
	})
	runs := func(status v1.ContainerStatus) bool { return status.State.Running != nil }
	return !provider.IsTerminal(pod.Status.Phase) && (hasSandbox || slices.ContainsFunc(containerStatuses(pod), runs))
}

func newPodList() *v1.PodList {
	return &v1.PodList{TypeMeta: metav1.TypeMeta{Kind: "PodList", APIVersion: "v1"}, Items: []v1.Pod{}}
}

func containerStatuses(pod *v1.Pod) []v1.ContainerStatus {
	return slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses, pod.Status.EphemeralContainerStatuses)
}

// findPod returns the pod that the request's path names.
func (k *kubelet) findPod(r *http.Request) (*v1.Pod, error) {
	name, uid := r.PathValue("pod"), r.PathValue("uid")
	pod, ok := k.Pods.Pod(r.PathValue("namespace"), name)
	if !ok {
		return nil, refusef(http.StatusNotFound, "pod %q does not exist", name)
	}
	if uid != "" && uid != string(pod.UID) {
		return nil, refusef(http.StatusNotFound, "pod %q with UID %q does not exist", name, uid)
	}
	return pod, nil
}

// findContainer returns the container that the request's path names.
func (k *kubelet) findContainer(r *http.Request) (*v1.Pod, provider.ContainerRef, error) {
	pod, err := k.findPod(r)
	if err != nil {
		return nil, provider.ContainerRef{}, err
	}
	name := r.PathValue("container")
	if !slices.ContainsFunc(podspec.Containers(pod), func(c podspec.Container) bool { return c.Name == name }) {
		return nil, provider.ContainerRef{}, refusef(http.StatusNotFound, "container %q not found in pod %q", name, pod.Name)
	}
	return pod, provider.ContainerRef{Pod: pod.UID, Name: name}, nil
}
