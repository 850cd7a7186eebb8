package e2e

import (
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

const providerKey = "virtual-kubelet.io/provider"

// anyPod is a pod that the API server names.
func anyPod(n *harness.Node, script string) *v1.Pod {
	pod := n.Pod("", script)
	pod.GenerateName = "pod-"
	return pod
}

func requesting(pod *v1.Pod, name v1.ResourceName, amount string) *v1.Pod {
	list := v1.ResourceList{name: resource.MustParse(amount)}
	harness.MainOf(pod).Resources = v1.ResourceRequirements{Requests: list, Limits: list}
	return pod
}

func fieldVar(name, path string) v1.EnvVar {
	return v1.EnvVar{Name: name, ValueFrom: &v1.EnvVarSource{FieldRef: &v1.ObjectFieldSelector{FieldPath: path}}}
}

func resourceVar(name, field, divisor string) v1.EnvVar {
	return v1.EnvVar{Name: name, ValueFrom: &v1.EnvVarSource{
		ResourceFieldRef: &v1.ResourceFieldSelector{Resource: field, Divisor: resource.MustParse(divisor)},
	}}
}

func configVar(name, configMap, key string, optional bool) v1.EnvVar {
	return v1.EnvVar{Name: name, ValueFrom: &v1.EnvVarSource{
		ConfigMapKeyRef: &v1.ConfigMapKeySelector{LocalObjectReference: harness.Ref(configMap), Key: key, Optional: &optional},
	}}
}

func secretVar(name, secret, key string) v1.EnvVar {
	return v1.EnvVar{Name: name, ValueFrom: &v1.EnvVarSource{
		SecretKeyRef: &v1.SecretKeySelector{LocalObjectReference: harness.Ref(secret), Key: key},
	}}
}

func probe(handler v1.ProbeHandler, failures int32) *v1.Probe {
	return &v1.Probe{ProbeHandler: handler, PeriodSeconds: 1, TimeoutSeconds: 60, FailureThreshold: failures}
}

func fileExists(path string) v1.ProbeHandler {
	return v1.ProbeHandler{Exec: &v1.ExecAction{Command: []string{"test", "-e", path}}}
}

// template leaves it to the scheduler to place the pod, which only this node suits.
func template(n *harness.Node, pod *v1.Pod, restart v1.RestartPolicy) v1.PodTemplateSpec {
	spec := pod.Spec
	spec.NodeName, spec.RestartPolicy = "", restart
	spec.NodeSelector = map[string]string{v1.LabelHostname: n.Name}
	spec.Tolerations = append(spec.Tolerations, v1.Toleration{Key: providerKey, Operator: v1.TolerationOpExists})
	return v1.PodTemplateSpec{ObjectMeta: metav1.ObjectMeta{Labels: map[string]string{"app": pod.Name}}, Spec: spec}
}

// scheduled leaves it to the scheduler to bind the pod to the node.
func scheduled(n *harness.Node, pod *v1.Pod) *v1.Pod {
	pod.Spec = template(n, pod, pod.Spec.RestartPolicy).Spec
	return pod
}

// endingOf describes the state of the main container, as harness.Ending does.
func endingOf(pod *v1.Pod) string { return harness.Ending(harness.StatusOf(pod, "main").State) }

// refused creates a pod that must fail, with an event, and returns its status.
func refused(n *harness.Node, pod *v1.Pod) v1.PodStatus {
	n.T.Helper()
	pod = n.Await(n.Create(pod), "be refused", harness.Finished)
	expect.Equal(n.T, "phase", pod.Status.Phase, v1.PodFailed)
	if pod.Status.Reason == "" {
		n.T.Fatalf("pod %s has no reason", pod.Name)
	}
	expect.Equal(n.T, "event type", n.AwaitEvent(pod, pod.Status.Reason).Type, v1.EventTypeWarning)
	return pod.Status
}
