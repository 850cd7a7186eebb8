package podspec_test

import (
	"fmt"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider/podspec"
)

// A provider names the fields that it honours, and its Check method refuses all others.
func ExampleSupports() {
	support := podspec.Supports("containers.command", "containers.args", "containers.env")

	pod := &v1.Pod{Spec: v1.PodSpec{Containers: []v1.Container{{Name: "main", Image: "busybox", Command: []string{"date"}}}}}
	fmt.Println(support.Check(pod))

	pod.Spec.Containers[0].SecurityContext = &v1.SecurityContext{Privileged: new(true)}
	fmt.Println(support.Check(pod))
	// Output:
	// <nil>
	// spec.containers[0].securityContext.privileged: this provider does not support it
}

// A runtime under the supervisor names only what it adds to the supervisor's own work.
func ExampleSupervised() {
	support := podspec.Supervised().With("containers.workingDir")

	fmt.Println(support.Check(&v1.Pod{Spec: v1.PodSpec{Containers: []v1.Container{{
		Name: "main", WorkingDir: "/srv",
		ReadinessProbe: &v1.Probe{ProbeHandler: v1.ProbeHandler{HTTPGet: &v1.HTTPGetAction{Path: "/ready"}}},
		LivenessProbe:  &v1.Probe{ProbeHandler: v1.ProbeHandler{Exec: &v1.ExecAction{Command: []string{"true"}}}},
	}}}}))
	// Output:
	// spec.containers[0].livenessProbe.exec: this provider does not support it
}

// A provider that honours only some values of a field names the field, and refuses the other values itself.
func ExampleSupport_Refusals() {
	support := podspec.Supports("containers.workingDir")

	pod := &v1.Pod{Spec: v1.PodSpec{HostPID: true, Containers: []v1.Container{{Name: "main", WorkingDir: "/srv"}}}}
	refused := support.Refusals(pod)
	for _, c := range podspec.Containers(pod) {
		refused.Add(c.WorkingDir != "" && c.WorkingDir != "/work", c.Path.Child("workingDir"), "must be /work")
	}
	fmt.Println(refused.Err())
	// Output:
	// spec.hostPID: this provider does not support it; spec.containers[0].workingDir: must be /work
}
