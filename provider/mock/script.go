package mock

import (
	"fmt"
	"strconv"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider"
)

// The annotations by which a pod says how it behaves.
const (
	annotationPrefix     = "mock.virtual-kubelet.io/"
	startDelayAnnotation = annotationPrefix + "start-delay"
	runTimeAnnotation    = annotationPrefix + "run-time"
	exitCodeAnnotation   = annotationPrefix + "exit-code"
)

// script is how a pod's containers behave.
type script struct {
	startDelay, runTime time.Duration
	exitCode            int32
	// ends is false for containers that run until they are stopped.
	ends bool
}

// scriptOf refuses an annotation that it cannot read, rather than run the pod as if that were absent.
func scriptOf(pod *v1.Pod) (script, *provider.Rejection) {
	s := script{ends: pod.Spec.RestartPolicy == v1.RestartPolicyNever || pod.Spec.RestartPolicy == v1.RestartPolicyOnFailure}
	var refusal *provider.Rejection
	for key, value := range pod.Annotations {
		if !strings.HasPrefix(key, annotationPrefix) {
			continue
		}
		// The message that sorts first is kept, so that it does not depend on the map's order.
		if wanted := s.set(key, strings.TrimSpace(value)); wanted != "" {
			message := fmt.Sprintf("metadata.annotations[%s]: got %.64q, want %s", key, value, wanted)
			if refusal == nil || message < refusal.Message {
				refusal = &provider.Rejection{Reason: provider.ReasonUnsupportedField, Message: message}
			}
		}
	}
	return s, refusal
}

// set returns what is allowed, if the value is not.
func (s *script) set(key, value string) (wanted string) {
	switch key {
	case startDelayAnnotation, runTimeAnnotation:
		length, err := time.ParseDuration(value)
		if err != nil || length < 0 {
			return "a duration with its unit, such as 500ms or 2m"
		}
		if key == startDelayAnnotation {
			s.startDelay = length
		} else {
			s.runTime, s.ends = length, true
		}
	case exitCodeAnnotation:
		code, err := strconv.ParseUint(value, 10, 8)
		if err != nil {
			return "a number from 0 to 255"
		}
		s.exitCode, s.ends = int32(code), true
	default:
		return "no such annotation: there are start-delay, run-time and exit-code"
	}
	return ""
}

// Trim drops from a pod what neither this provider nor admission reads, since a
// mock node may hold very many.
func Trim(pod *v1.Pod) {
	delete(pod.Annotations, v1.LastAppliedConfigAnnotation)
	spec := &pod.Spec
	spec.Volumes, spec.SecurityContext, spec.TopologySpreadConstraints, spec.ImagePullSecrets = nil, nil, nil, nil
	if spec.Affinity != nil {
		spec.Affinity.PodAffinity, spec.Affinity.PodAntiAffinity = nil, nil
	}
	for _, list := range [][]v1.Container{spec.InitContainers, spec.Containers} {
		for i, c := range list {
			list[i] = v1.Container{Name: c.Name, Image: c.Image, Ports: c.Ports, Resources: c.Resources, RestartPolicy: c.RestartPolicy}
		}
	}
}
