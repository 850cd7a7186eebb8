package e2e

import (
	"context"
	"fmt"
	"path/filepath"
	"testing"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"

	"github.com/vkubelet/vkubelet/e2e/controlplane"
	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

// mirrorRig is a cluster node with the gate. The test plays the remote cluster's load balancer.
type mirrorRig struct {
	balanced
	remote  *harness.Remote
	mirrors *harness.History[*v1.Service]
}

func (m mirrorRig) awaitMirror(home *v1.Service, what string, condition func(*v1.Service) bool) *v1.Service {
	m.T.Helper()
	return m.mirrors.Await(m.T, "the mirror of "+home.Name+" to "+what, func(v harness.Version[*v1.Service]) bool {
		return !v.Gone && harness.Marked(v.Object, m.Name) && harness.Marked(v.Object, home.Name) && condition(v.Object)
	})
}

func (m mirrorRig) mirrorOf(home *v1.Service) *v1.Service {
	m.T.Helper()
	return m.awaitMirror(home, "be made", func(*v1.Service) bool { return true })
}

func (m mirrorRig) patchMirror(mirror *v1.Service, patch string, subresource ...string) {
	m.T.Helper()
	_, err := m.remote.Worker.Admin.CoreV1().Services(mirror.Namespace).Patch(m.T.Context(), mirror.Name, types.MergePatchType, []byte(patch), metav1.PatchOptions{}, subresource...)
	expect.NoError(m.T, err)
}

func (c balancerCluster) mirrorsServices(t *testing.T) {
	r := harness.StartRemote(t)
	kubeconfig := filepath.Join(t.TempDir(), "remote.kubeconfig")
	expect.NoError(t, controlplane.WriteKubeconfig(kubeconfig, r.Config))
	n := harness.NewNodeIn(t, c.ControlPlane, balancerGate, "VKUBELET_PROVIDER=cluster", "VKUBELET_REMOTE_KUBECONFIG="+kubeconfig,
		"VKUBELET_REMOTE_NODE_SELECTOR="+v1.LabelHostname+"="+r.Worker.Name, "VKUBELET_REMOTE_LOAD_BALANCER_CLASS=example.com/remote")
	t.Cleanup(r.Link.Restore)
	m := mirrorRig{balancedIn(n), r, harness.Record(t, r.Worker.Admin, &v1.Service{}, "services", metav1.NamespaceAll, "")}

	m.startsOnceGranted()
	web := m.bringsTheAddressBack()
	m.followsAndRepairs(web)
	m.cleansUp(web)
	m.sharesWithAHost(c.newHosts(t, 1)[0])
}

func (m mirrorRig) startsOnceGranted() {
	t := m.T
	m.RefusesToStart(1, "cannot get, list, watch services", "deploy/kubernetes/remote-load-balancer.yaml")
	runDoctor(m.Node).has("FAIL", "remote-load-balancer.yaml")

	applyBalancerManifest(m.remote.Worker, "remote-load-balancer.yaml")
	t.Cleanup(func() {
		expect.NoError(t, m.remote.Worker.Admin.RbacV1().ClusterRoleBindings().Delete(context.Background(), "vkubelet-remote-load-balancer", metav1.DeleteOptions{}))
	})
	expect.Eventually(t, "the remote role to apply", func(ctx context.Context) error {
		_, err := kubernetes.NewForConfigOrDie(m.remote.Config).CoreV1().Services("").List(ctx, metav1.ListOptions{Limit: 1})
		return err
	})
	runDoctor(m.Node).healthy()
	m.remote.Link.Cut()
	m.Start()
}

func (m mirrorRig) bringsTheAddressBack() *v1.Service {
	t := m.T
	web := m.create("web", 80, func(s *v1.Service) {
		s.Annotations = map[string]string{"service.beta.kubernetes.io/aws-load-balancer-scheme": "internal"}
	})
	claimed := m.awaitStatus(web, "RemoteUnreachable")
	expect.Equal(t, "the claim", append(claimed.Finalizers, claimed.Annotations[balancerClaim]), []string{balancerFinalizer, m.Name})
	m.remote.Link.Restore()
	mirror := m.mirrorOf(web)
	expect.Equal(t, "the mirror's class", *mirror.Spec.LoadBalancerClass, "example.com/remote")
	expect.Equal(t, "the mirror's scheme", mirror.Annotations["service.beta.kubernetes.io/aws-load-balancer-scheme"], "internal")

	m.AwaitNode("have room for pods", func(node *v1.Node) bool { return node.Status.Allocatable.Pods().Value() > 0 })
	pod := m.Pod("web", harness.Idle)
	pod.Labels = web.Spec.Selector
	twin := m.remote.AwaitTwin(t, m.Run(pod), "be ready", harness.Ready)
	expect.Equal(t, "the mirror selects the twin", twin.Namespace == mirror.Namespace && labels.SelectorFromSet(mirror.Spec.Selector).Matches(labels.Set(twin.Labels)), true)

	m.patchMirror(mirror, `{"status":{"loadBalancer":{"ingress":[{"ip":"192.0.2.80"},{"hostname":"lb.example.com"}]}}}`, "status")
	expect.Equal(t, "the ingress", m.awaitStatus(web, "Mirrored", "192.0.2.80", "lb.example.com").Status.LoadBalancer.Ingress,
		[]v1.LoadBalancerIngress{{IP: "192.0.2.80", IPMode: new(v1.LoadBalancerIPModeProxy)}, {Hostname: "lb.example.com"}})

	_, err := m.remote.Worker.Admin.CoreV1().Events(mirror.Namespace).Create(t.Context(), &v1.Event{
		ObjectMeta: harness.Named("complaint"), Type: v1.EventTypeWarning, Reason: "SyncLoadBalancerFailed", Message: "no subnet",
		InvolvedObject: v1.ObjectReference{Kind: "Service", Namespace: mirror.Namespace, Name: mirror.Name, UID: mirror.UID},
	}, metav1.CreateOptions{})
	expect.NoError(t, err)
	m.awaitWarning(web, "SyncLoadBalancerFailed", "no subnet")

	var refusal error
	awaitTrue(t, "the remote policy to refuse externalIPs", func() bool {
		services := kubernetes.NewForConfigOrDie(m.remote.Config).CoreV1().Services(mirror.Namespace)
		wish := mirror.DeepCopy()
		wish.ResourceVersion, wish.Spec.ExternalIPs = "", []string{"192.0.2.1"}
		_, refusal = services.Update(t.Context(), wish, metav1.UpdateOptions{DryRun: []string{metav1.DryRunAll}})
		return apierrors.IsForbidden(refusal)
	})
	expect.Contains(t, "the refusal", refusal.Error(), "have no externalIPs")
	return web
}

func (m mirrorRig) followsAndRepairs(web *v1.Service) {
	t, mirror := m.T, m.mirrorOf(web)
	m.patchMirror(mirror, `{"metadata":{"annotations":{"example.com/theirs":"kept"}},"spec":{"selector":{"app":"drift"}}}`)
	m.awaitMirror(web, "be repaired", func(s *v1.Service) bool {
		return s.Annotations["example.com/theirs"] == "kept" && s.Spec.Selector["app"] == "web"
	})
	m.patch(web, `{"metadata":{"annotations":{"service.beta.kubernetes.io/aws-load-balancer-scheme":null}},"spec":{"externalTrafficPolicy":"Local"}}`)
	changed := m.awaitMirror(web, "follow", func(s *v1.Service) bool { return s.Spec.HealthCheckNodePort != 0 })
	expect.Equal(t, "the mirror's ports", changed.Spec.Ports, mirror.Spec.Ports)
	expect.Lacks(t, "the mirror's annotations", fmt.Sprint(changed.Annotations), "aws-load-balancer-scheme")

	quotas := m.remote.Worker.Admin.CoreV1().ResourceQuotas(mirror.Namespace)
	m.remote.Worker.Kubectl("create", "quota", "one", "--namespace="+mirror.Namespace, "--hard=services.loadbalancers=1")
	awaitTrue(t, "the quota to count", func() bool {
		quota, err := quotas.Get(t.Context(), "one", metav1.GetOptions{})
		return err == nil && len(quota.Status.Used) > 0
	})
	extra := m.create("extra", 80, func(s *v1.Service) {
		s.Finalizers, s.Annotations = []string{"example.com/hold"}, map[string]string{v1.LastAppliedConfigAnnotation: "{}"}
	})
	m.awaitWarning(extra, "RemoteError", "exceeded quota")
	expect.NoError(t, quotas.Delete(t.Context(), "one", metav1.DeleteOptions{}))
	lost := m.mirrorOf(extra)
	expect.NoError(t, m.remote.Worker.Admin.CoreV1().Services(lost.Namespace).Delete(t.Context(), lost.Name, metav1.DeleteOptions{}))
	again := m.awaitMirror(extra, "be made again", func(s *v1.Service) bool { return s.UID != lost.UID })

	m.patch(extra, `{"spec":{"type":"ClusterIP"}}`)
	freed := m.await(extra, "lose its marks", func(s *v1.Service) bool { return s.Spec.Type == v1.ServiceTypeClusterIP && hasNoBalancerMarks(s) })
	expect.Equal(t, "the finalizers of others", freed.Finalizers, extra.Finalizers)
	expect.Equal(t, "the annotations of others", freed.Annotations, extra.Annotations)
	awaitServiceGone(t, m.mirrors, again)
}

func (m mirrorRig) cleansUp(web *v1.Service) {
	t, mirror := m.T, m.mirrorOf(web)
	m.patchMirror(mirror, `{"metadata":{"finalizers":["example.com/load-balancer"]}}`)
	m.remote.Link.Cut()
	m.remove(web)
	m.awaitStatus(web, "RemoteUnreachable", "192.0.2.80", "lb.example.com")
	m.remote.Link.Restore()
	m.awaitStatus(web, "Unmirroring")
	m.awaitMirror(web, "be deleted", func(s *v1.Service) bool { return s.DeletionTimestamp != nil })
	m.patchMirror(mirror, `{"metadata":{"finalizers":null}}`)
	awaitServiceGone(t, m.history, web)

	// A Service that is forced away behind the agent's back leaves its mirror, and a copy of that is not ours.
	forced := m.create("forced", 80)
	orphan := m.mirrorOf(forced)
	remoteServices := m.remote.Worker.Admin.CoreV1().Services(orphan.Namespace)
	copied, err := remoteServices.Create(t.Context(), &v1.Service{
		ObjectMeta: metav1.ObjectMeta{Name: "copy", Labels: orphan.Labels, Annotations: orphan.Annotations},
		Spec:       v1.ServiceSpec{Ports: []v1.ServicePort{{Port: 80}}},
	}, metav1.CreateOptions{})
	expect.NoError(t, err)
	m.Kill()
	m.remove(forced)
	m.patch(forced, `{"metadata":{"finalizers":null}}`)
	m.Start()
	awaitServiceGone(t, m.mirrors, orphan)
	expect.NoError(t, remoteServices.Delete(t.Context(), copied.Name, metav1.DeleteOptions{Preconditions: &metav1.Preconditions{ResourceVersion: &copied.ResourceVersion}}))
}

func (m mirrorRig) sharesWithAHost(host *harness.Node) {
	t := m.T
	host.Start()
	burst := m.create("burst", 80)
	m.awaitStatus(burst, "Published", "127.0.0.1")
	m.setEndpoints(burst, m.Node)
	mirror := m.mirrorOf(burst)
	m.setEndpoints(burst)
	m.patchMirror(mirror, `{"status":{"loadBalancer":{"ingress":[{"ip":"192.0.2.81"}]}}}`, "status")
	m.awaitStatus(burst, "Mirrored", "192.0.2.81")
	near := m.create("near", 80)
	m.awaitStatus(near, "Published", "127.0.0.1")

	// With its node gone, the Service stays until the claim is given up.
	m.Crash()
	m.remove(burst)
	m.awaitWarning(burst, "ClaimStranded", "cannot finish its deletion")
	followAdvice(m.Node, runDoctor(host).has("warn LoadBalancer gate", "/burst is mirrored by "+m.Name))
	awaitServiceGone(t, m.history, burst)

	// The cluster node clears the address of the last host.
	host.Crash()
	m.Start()
	awaitServiceGone(t, m.mirrors, mirror)
	m.awaitStatus(near, "NoNodes")
}
