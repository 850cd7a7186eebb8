package local

import (
	"context"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/spf13/pflag"
	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider/podspec"
)

const defaultContainerAnnotation = "kubectl.kubernetes.io/default-container"

// target holds the flags that help a pod's name to choose a container.
type target struct {
	namespace, container string
}

func (t *target) define(flags *pflag.FlagSet) {
	flags.StringVarP(&t.namespace, "namespace", "n", "", "the pod's namespace, needed if several have a pod of its name")
	flags.StringVarP(&t.container, "container", "c", "", "the container; by default the one that "+defaultContainerAnnotation+" names, or the first")
}

// podsNamed takes NAME or pod/NAME, and returns at least one pod or an error.
func podsNamed(pods []v1.Pod, namespace, name string) (found []v1.Pod, err error) {
	if kind, rest, hasKind := strings.Cut(name, "/"); hasKind {
		if !slices.Contains([]string{"pod", "pods", "po"}, strings.ToLower(kind)) {
			return nil, fmt.Errorf("%q names no pod: give NAME or pod/NAME, and a namespace with -n", name)
		}
		name = rest
	}
	for _, pod := range pods {
		if pod.Name == name {
			found = append(found, pod)
		}
	}
	switch {
	case len(found) > 0:
		return found, nil
	case namespace != "":
		return nil, fmt.Errorf("pod %q not found in namespace %q on this node", name, namespace)
	}
	return nil, fmt.Errorf("pod %q not found on this node", name)
}

func (t *target) findPod(ctx context.Context, s *Session, name string) (*v1.Pod, error) {
	pods, err := s.listPods(ctx, t.namespace)
	if err == nil {
		pods, err = podsNamed(pods, t.namespace, name)
	}
	if err != nil {
		return nil, err
	}
	var namespaces []string
	for _, pod := range pods {
		namespaces = append(namespaces, pod.Namespace)
	}
	if namespaces = slices.Compact(namespaces); len(namespaces) > 1 {
		return nil, fmt.Errorf("there is a pod %q in each of the namespaces %s: choose one with -n", pods[0].Name, strings.Join(namespaces, ", "))
	}
	// A pod may share its name with an earlier one that is still stopping.
	return new(slices.MaxFunc(pods, func(a, b v1.Pod) int { return a.CreationTimestamp.Compare(b.CreationTimestamp.Time) })), nil
}

// chooseContainer says on notes when it had to choose among several.
func (t *target) chooseContainer(pod *v1.Pod, notes io.Writer) (string, error) {
	names := containerNames(pod)
	annotated := pod.Annotations[defaultContainerAnnotation]
	switch {
	case slices.Contains(names, t.container):
		return t.container, nil
	case t.container != "":
		return "", fmt.Errorf("container %s is not valid for pod %s, which has: %s", t.container, pod.Name, describeContainers(pod))
	case slices.Contains(names, annotated):
		return annotated, nil
	case len(pod.Spec.Containers) == 0:
		return "", fmt.Errorf("the containers of pod %s are not known", pod.Name)
	case annotated != "":
		fmt.Fprintf(notes, "Default container name %q not found in pod %s\n", annotated, pod.Name)
	}
	first := pod.Spec.Containers[0].Name
	if len(names) > 1 {
		fmt.Fprintf(notes, "Defaulted container %q out of: %s\n", first, describeContainers(pod))
	}
	return first, nil
}

func containerNames(pod *v1.Pod) (names []string) {
	for _, c := range podspec.Containers(pod) {
		names = append(names, c.Name)
	}
	return names
}

func describeContainers(pod *v1.Pod) string {
	var names []string
	for _, c := range pod.Spec.Containers {
		names = append(names, c.Name)
	}
	for _, c := range pod.Spec.EphemeralContainers {
		names = append(names, c.Name+" (ephem)")
	}
	for _, c := range pod.Spec.InitContainers {
		names = append(names, c.Name+" (init)")
	}
	return strings.Join(names, ", ")
}

func (t *target) suggest(ctx context.Context, s *Session, flag string, args []string) []string {
	switch {
	case flag == "namespace":
		return s.namespaces(ctx)
	case flag == "" && len(args) == 0:
		return s.podNames(ctx, t.namespace)
	case flag == "container" && len(args) > 0:
		if pod, err := t.findPod(ctx, s, args[0]); err == nil {
			return containerNames(pod)
		}
	}
	return nil
}
