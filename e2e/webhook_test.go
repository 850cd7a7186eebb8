package e2e

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"io"
	"net/http"
	"strings"
	"syscall"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

const claimField = "spec.volumes[0].persistentVolumeClaim"

func TestWebhookRefusesAtApplyInTheNodesWords(t *testing.T) {
	t.Parallel()
	n := startWebhook(harness.NewNode(t))
	ctx, apps := t.Context(), n.Admin.AppsV1()
	words := n.RefusedAtApply(podWithClaim(n, "bare"), claimField)

	broken := idleDeployment(n, podWithClaim(n, "db"))
	refusal := fmt.Sprintf("node %s (process provider) cannot run this: %s (paths are within spec.template)", n.Name, words)
	awaitKubectl(n, broken, 1, refusal, "apply", "--dry-run=server", "--filename=-")
	t.Log(awaitKubectl(n, broken, 1, refusal, "apply", "--filename=-").Stderr)
	awaitKubectl(n, idleDeployment(n, n.Pod("db", harness.Idle)), 0, "", "apply", "--filename=-")
	awaitKubectl(n, broken, 1, refusal, "apply", "--dry-run=server", "--filename=-")

	name, selector, pods := broken.ObjectMeta, broken.Spec.Selector, broken.Spec.Template
	job := batchv1.JobSpec{Template: template(n, podWithClaim(n, "db"), v1.RestartPolicyNever)}
	name.Name = "other"
	for kind, create := range map[string]func() (any, error){
		"ReplicationController": func() (any, error) {
			return n.Admin.CoreV1().ReplicationControllers(n.Name).Create(ctx,
				&v1.ReplicationController{ObjectMeta: name, Spec: v1.ReplicationControllerSpec{Template: &pods}}, dryCreate())
		},
		"ReplicaSet": func() (any, error) {
			return apps.ReplicaSets(n.Name).Create(ctx, &appsv1.ReplicaSet{ObjectMeta: name, Spec: appsv1.ReplicaSetSpec{Selector: selector, Template: pods}}, dryCreate())
		},
		"DaemonSet": func() (any, error) {
			return apps.DaemonSets(n.Name).Create(ctx, &appsv1.DaemonSet{ObjectMeta: name, Spec: appsv1.DaemonSetSpec{Selector: selector, Template: pods}}, dryCreate())
		},
		"StatefulSet": func() (any, error) {
			return apps.StatefulSets(n.Name).Create(ctx, &appsv1.StatefulSet{ObjectMeta: name, Spec: appsv1.StatefulSetSpec{
				Selector: selector, Template: template(n, n.Pod("db", harness.Idle), v1.RestartPolicyAlways),
				VolumeClaimTemplates: []v1.PersistentVolumeClaim{{ObjectMeta: harness.Named("data"), Spec: v1.PersistentVolumeClaimSpec{
					AccessModes: []v1.PersistentVolumeAccessMode{v1.ReadWriteOnce},
					Resources:   v1.VolumeResourceRequirements{Requests: v1.ResourceList{v1.ResourceStorage: resource.MustParse("1Gi")}},
				}}},
			}}, dryCreate())
		},
		"Job": func() (any, error) {
			return n.Admin.BatchV1().Jobs(n.Name).Create(ctx, &batchv1.Job{ObjectMeta: name, Spec: job}, dryCreate())
		},
		"CronJob": func() (any, error) {
			return n.Admin.BatchV1().CronJobs(n.Name).Create(ctx, &batchv1.CronJob{
				ObjectMeta: name, Spec: batchv1.CronJobSpec{Schedule: "@daily", JobTemplate: batchv1.JobTemplateSpec{Spec: job}},
			}, dryCreate())
		},
	} {
		expect.Eventually(t, "the refusal of a "+kind, func(context.Context) error {
			_, err := create()
			return harness.RefusedWith(err, words)
		})
	}

	// Which users a pod may have is up to each node.
	doubtful := idleDeployment(n, n.Pod("doubtful", harness.Idle))
	doubtful.Spec.Template.Spec.NodeSelector = map[string]string{providerKey: "process"}
	doubtful.Spec.Template.Spec.SecurityContext = &v1.PodSecurityContext{RunAsUser: new(int64(64001))}
	awaitKubectl(n, doubtful, 0, "another such node might: spec.securityContext.runAsUser", "apply", "--dry-run=server", "--filename=-")

	web := n.Run(n.Pod("web", harness.Idle))
	expect.NoError(t, debugDryly(ctx, n, web, `{"name":"debug","image":"none","command":["true"]}`))
	awaitDebugDenial(n, web, `{"name":"debug","image":"none"}`, "spec.ephemeralContainers[0].command")
	expect.Lacks(t, "the agent's log", n.AgentLog(), "level=ERROR", "cannot keep", "panic")
}

// reviewsAnswered asks the webhook, as the API server would find it.
func reviewsAnswered(n *harness.Node) string {
	n.T.Helper()
	client := awaitWebhook(n, "exist", func(*webhookConfiguration) bool { return true }).Webhooks[0].ClientConfig
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(client.CABundle)
	transport := &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots}, DisableKeepAlives: true}
	response, err := (&http.Client{Transport: transport}).Get(*client.URL)
	expect.NoError(n.T, err)
	defer response.Body.Close()
	count, err := io.ReadAll(response.Body)
	expect.NoError(n.T, err)
	return string(count)
}

func TestWebhookIsCalledOnlyForWhatIsPinned(t *testing.T) {
	t.Parallel()
	n := withWebhook(harness.NewNode(t))
	deployments := n.Admin.AppsV1().Deployments(n.Name)
	broken := idleDeployment(n, podWithClaim(n, "db"))
	broken.Spec.Template.Spec.HostAliases = []v1.HostAlias{{IP: "192.0.2.1", Hostnames: []string{"db"}}}
	_, err := deployments.Create(t.Context(), broken, metav1.CreateOptions{})
	expect.NoError(t, err)
	startWebhook(n)

	type term = v1.NodeSelectorTerm
	in := func(key string, values ...string) []v1.NodeSelectorRequirement {
		return []v1.NodeSelectorRequirement{{Key: key, Operator: v1.NodeSelectorOpIn, Values: values}}
	}
	placed := func(selector map[string]string, terms ...term) *v1.Pod {
		pod := podWithClaim(n, "placed")
		pod.Spec.NodeName, pod.Spec.NodeSelector = "", selector
		pod.Spec.Tolerations = []v1.Toleration{{Key: providerKey, Value: "process"}}
		if terms != nil {
			pod.Spec.Affinity = &v1.Affinity{NodeAffinity: &v1.NodeAffinity{
				RequiredDuringSchedulingIgnoredDuringExecution: &v1.NodeSelector{NodeSelectorTerms: terms},
			}}
		}
		return pod
	}
	here, ours := term{MatchExpressions: in(v1.LabelHostname, n.Name)}, term{MatchExpressions: in(providerKey, "process")}
	for _, pod := range []*v1.Pod{
		placed(map[string]string{v1.LabelHostname: n.Name}),
		placed(map[string]string{providerKey: "process"}),
		placed(map[string]string{"type": "virtual-kubelet"}, here),
		placed(nil, ours, term{MatchFields: in("metadata.name", n.Name)}),
	} {
		n.AwaitDenial(pod, claimField)
	}

	before := reviewsAnswered(n)
	bound := placed(map[string]string{providerKey: "process"})
	bound.Spec.NodeName = n.Name + "-0"
	for _, pod := range []*v1.Pod{
		bound, placed(nil),
		placed(map[string]string{providerKey: "container"}),
		placed(map[string]string{providerKey: "process", v1.LabelHostname: n.Name + "0"}),
		placed(nil, term{MatchExpressions: in(providerKey, "process", "container")}),
		placed(nil, term{MatchExpressions: in(v1.LabelHostname, n.Name, "another")}),
		placed(nil, here, term{MatchExpressions: in("zone", "a")}),
	} {
		_, err := n.Pods.Create(t.Context(), pod, dryCreate())
		expect.NoError(t, err)
	}
	_, err = n.Admin.CoreV1().Pods(metav1.NamespaceDefault).Create(t.Context(), podWithClaim(n, "outside"), dryCreate())
	expect.NoError(t, err)
	_, err = deployments.Patch(t.Context(), "db", types.MergePatchType, []byte(`{"metadata":{"labels":{"a":"b"}},"spec":{"replicas":1}}`), metav1.PatchOptions{})
	expect.NoError(t, err)
	n.PodHistory.Await(t, "the Deployment's pod", func(harness.Version[*v1.Pod]) bool { return true })
	expect.Equal(t, "the reviews answered", reviewsAnswered(n), before)

	const halfMended = `--patch={"spec":{"template":{"spec":{"hostAliases":null}}}}`
	awaitKubectl(n, "", 0, "Warning: node "+n.Name, "patch", "deployment/db", "--dry-run=server", halfMended)
}

func TestDeadWebhookBlocksNothing(t *testing.T) {
	t.Parallel()
	n := startWebhook(harness.NewNode(t))
	pod := podWithClaim(n, "db")
	passes := func() {
		t.Helper()
		expect.Equal(t, "the webhook is gone", webhookIsGone(n), false)
		_, err := n.Pods.Create(t.Context(), pod, dryCreate())
		expect.NoError(t, err)
	}
	n.AwaitDenial(pod, claimField)
	func() {
		n.Signal(syscall.SIGSTOP)
		defer n.Signal(syscall.SIGCONT)
		passes()
		runDoctor(n).has("FAIL admission webhook", "gets no answer", "VKUBELET_ADMISSION_PORT")
	}()
	n.AwaitDenial(pod, claimField)

	n.Kill()
	passes()
	n.Start()
	n.AwaitDenial(pod, claimField)

	n.Stop()
	expect.Equal(t, "the webhook is gone after a clean stop", webhookIsGone(n), true)
}

func TestWebhookRegistrationIsRepairedAndCollected(t *testing.T) {
	t.Parallel()
	n := startWebhook(harness.NewNode(t))
	name := "vkubelet-" + n.Name
	first := awaitWebhook(n, "exist", func(*webhookConfiguration) bool { return true })

	const drift = `[{"op":"replace","path":"/webhooks/0/rules","value":[]},{"op":"add","path":"/metadata/labels","value":{"team":"a"}}]`
	_, err := webhooksOf(n).Patch(t.Context(), name, types.JSONPatchType, []byte(drift), metav1.PatchOptions{})
	expect.NoError(t, err)
	repaired := awaitWebhook(n, "be repaired", func(c *webhookConfiguration) bool { return len(c.Webhooks[0].Rules) > 0 })
	expect.Equal(t, "the webhooks", repaired.Webhooks, first.Webhooks)
	expect.Equal(t, "another's label", repaired.Labels["team"], "a")

	expect.NoError(t, webhooksOf(n).Delete(t.Context(), name, metav1.DeleteOptions{}))
	awaitWebhook(n, "come back", func(c *webhookConfiguration) bool { return c.UID != first.UID })

	expect.NoError(t, n.Admin.CoreV1().Nodes().Delete(t.Context(), n.Name, metav1.DeleteOptions{}))
	again := n.AwaitNode("be registered again", func(node *v1.Node) bool { return node.UID != first.OwnerReferences[0].UID })
	awaitWebhook(n, "belong to the new Node", func(c *webhookConfiguration) bool { return c.OwnerReferences[0].UID == again.UID })

	n.Kill()
	expect.NoError(t, n.Admin.CoreV1().Nodes().Delete(t.Context(), n.Name, metav1.DeleteOptions{}))
	awaitTrue(t, "the webhook to go with its Node", func() bool { return webhookIsGone(n) })
}

func TestWebhookFollowsTheLeaderOfSeveralNodes(t *testing.T) {
	t.Parallel()
	n := withWebhook(newContender(t, twoNodes))
	n.AfterStop = func() {
		for _, suffix := range []string{"-0", "-1"} {
			expect.NoError(t, n.Admin.CoreV1().Nodes().Delete(context.Background(), n.Name+suffix, metav1.DeleteOptions{}))
		}
	}
	n.Launch()
	pod := podWithClaim(n, "scripted") // a mock node ignores volumes
	pod.Spec.NodeName, pod.Annotations = n.Name+"-1", map[string]string{"mock.virtual-kubelet.io/exit-code": "none"}
	refusal := "node " + n.Name + "-1 (mock provider) cannot run this: metadata.annotations[mock.virtual-kubelet.io/exit-code]"
	n.AwaitDenial(pod, refusal)

	standBy(n)
	moved := func(c *webhookConfiguration) bool {
		return strings.Contains(*c.Webhooks[0].ClientConfig.URL, "127.0.0.2:")
	}
	successors := func() *webhookConfiguration {
		n.Signal(syscall.SIGSTOP)
		defer n.Signal(syscall.SIGCONT)
		return awaitWebhook(n, "point at the successor", moved)
	}()
	n.AwaitExit()
	expect.Equal(t, "the configuration's UID", awaitWebhook(n, "stay with the successor", moved).UID, successors.UID)
	n.AwaitDenial(pod, refusal)
}
