package process_test

import (
	"fmt"
	"slices"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/providertest"
)

func TestManyContainersStartInOrderPastOneThatCannot(t *testing.T) {
	t.Parallel()
	agent := providertest.NewAgent(t, open(false))
	spec := shellPod("many", "exec sleep 600")
	for i := range 20 {
		spec.Spec.Containers = append(spec.Spec.Containers, providertest.Shell(fmt.Sprint("c", i), "label", "exec sleep 600"))
	}
	const broken = 7
	spec.Spec.Containers[broken].VolumeMounts = []v1.VolumeMount{{Name: "keys", MountPath: "/part", SubPath: "file/below"}}
	spec.Spec.Volumes = []v1.Volume{{Name: "keys", VolumeSource: secret()}}
	pod := agent.Add(spec)
	pod.Inputs.SetFiles("keys", provider.File{Path: "file", Mode: 0o400})

	others := func(s provider.Status) []v1.ContainerStatus {
		return slices.Delete(slices.Clone(s.Containers), broken, broken+1)
	}
	status := pod.Await("running but for one container", func(s provider.Status) bool {
		return !slices.ContainsFunc(others(s), func(c v1.ContainerStatus) bool { return !c.Ready })
	})
	if waiting := status.Containers[broken].State.Waiting; waiting == nil || waiting.Reason != "CreateContainerConfigError" {
		t.Errorf("the container that cannot start is %v", status.Containers[broken].State)
	}
	if !slices.IsSortedFunc(others(status), func(a, b v1.ContainerStatus) int {
		return a.State.Running.StartedAt.Compare(b.State.Running.StartedAt.Time)
	}) {
		t.Errorf("out of order: %v", status.Containers)
	}
}

func TestFirstReplicaOfATemplateLastsASecondBeforeItIsReady(t *testing.T) {
	t.Parallel()
	spec := shellPod("replica", "exec sleep 600")
	spec.OwnerReferences = []metav1.OwnerReference{{APIVersion: "apps/v1", Kind: "ReplicaSet", UID: "owner", Controller: new(true)}}
	started := providertest.NewAgent(t, open(false)).Start(spec).AwaitReady().Containers[0].State.Running.StartedAt
	// The steady clock and the keeper's are read a moment apart.
	if lasted := time.Since(started.Time); lasted < 990*time.Millisecond {
		t.Errorf("it was ready after %s", lasted)
	}
}
