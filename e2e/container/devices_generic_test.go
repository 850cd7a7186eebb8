package container

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/e2e/registry"
	"github.com/vkubelet/vkubelet/e2e/tools"
)

func TestGenericDevicePluginAsADaemonSet(t *testing.T) {
	long(t)
	t.Parallel()
	if !exists("/dev/fuse") {
		t.Skip("this host has no /dev/fuse")
	}
	const fuse = "example.com/fuse"
	program, err := tools.InstallDevicePlugin(t.Context(), "../tools", os.Stderr)
	expect.NoError(t, err)
	files, err := registry.Programs(program)
	expect.NoError(t, err)
	n := newNode(t)
	n.Start()

	labels := map[string]string{"app": "generic-device-plugin"}
	_, err = n.Admin.AppsV1().DaemonSets(n.Name).Create(t.Context(), &appsv1.DaemonSet{
		ObjectMeta: harness.Named("generic-device-plugin"),
		Spec: appsv1.DaemonSetSpec{Selector: &metav1.LabelSelector{MatchLabels: labels}, Template: v1.PodTemplateSpec{
			ObjectMeta: metav1.ObjectMeta{Labels: labels},
			Spec: v1.PodSpec{
				NodeSelector: map[string]string{v1.LabelHostname: n.Name},
				Tolerations:  []v1.Toleration{{Operator: v1.TolerationOpExists}},
				Containers: []v1.Container{{
					Name:            "main",
					Image:           push(t, build(t, registry.Config{}, files)),
					Command:         []string{"/bin" + program, "--domain=example.com", `--device={"name": "fuse", "groups": [{"count": 2, "paths": [{"path": "/dev/fuse"}]}]}`},
					SecurityContext: &v1.SecurityContext{Privileged: new(true)},
					VolumeMounts:    []v1.VolumeMount{{Name: "plugins", MountPath: "/var/lib/kubelet/device-plugins"}, {Name: "dev", MountPath: "/dev"}},
				}},
				Volumes: []v1.Volume{
					{Name: "plugins", VolumeSource: hostPath(filepath.Join(n.KubeletDir(), "device-plugins"))},
					{Name: "dev", VolumeSource: hostPath("/dev")},
				},
			},
		}},
	}, metav1.CreateOptions{})
	expect.NoError(t, err)
	n.awaitDevices(fuse, 2, 2)
	user := func() *v1.Pod {
		pod := n.pod("exec 3<>/dev/fuse; note opened yes; " + idle)
		limitTo(harness.MainOf(pod), fuse, 1)
		return pod
	}
	first := n.Run(user())
	n.Notes("opened", 1)
	n.prints(n.pod("mknod /tmp/fuse c 10 229; (true </tmp/fuse) 2>/dev/null || echo denied"), "denied")
	owner := n.deviceOwners()

	// The plugin sees by itself that its socket has gone.
	n.Kill()
	second := n.Create(user())
	n.Start()
	n.Notes("opened", 2)
	owners := n.deviceOwners()
	expect.Equal(t, "devices in use", len(owners), 2)
	expect.Contains(t, "owners", fmt.Sprint(owners), owner[0], second.Name)

	selector := metav1.ListOptions{LabelSelector: "app=generic-device-plugin"}
	pods := n.Admin.CoreV1().Pods(n.Name)
	old, err := pods.List(t.Context(), selector)
	expect.NoError(t, err)
	expect.Equal(t, "the plugin's restarts", harness.StatusOf(&old.Items[0], "main").RestartCount, 0)
	n.remove(&old.Items[0], second)
	expect.Eventually(t, "the next plugin to run", func(ctx context.Context) error {
		list, err := pods.List(ctx, selector)
		if err == nil && (len(list.Items) != 1 || !harness.Ready(&list.Items[0])) {
			err = fmt.Errorf("there are %d, or it is not ready", len(list.Items))
		}
		return err
	})
	third := n.Create(user())
	n.Notes("opened", 3)
	n.awaitDevices(fuse, 2, 2)
	expect.Contains(t, "owners", fmt.Sprint(n.deviceOwners()), owner[0], third.Name)
	expect.Equal(t, "the first pod's container", harness.StatusOf(n.Get(first), "main").State, harness.StatusOf(first, "main").State)
}
