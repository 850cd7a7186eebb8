package e2e

import (
	"strings"
	"testing"

	registrationv1 "k8s.io/api/admissionregistration/v1"
	v1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/e2e/controlplane"
	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

func TestWebhookPolicyConfinesANode(t *testing.T) {
	t.Parallel()
	n := startWebhook(harness.NewNode(t))
	own := awaitWebhook(n, "exist", func(*webhookConfiguration) bool { return true })
	dryRun := []string{metav1.DryRunAll}
	update := func(user controlplane.User, change func(*webhookConfiguration)) error {
		changed := own.DeepCopy()
		change(changed)
		_, err := webhooksAs(n, user).Update(t.Context(), changed, metav1.UpdateOptions{DryRun: dryRun})
		return err
	}
	type hook = registrationv1.ValidatingWebhook
	const shape, resources, pinned = "with failurePolicy Ignore", "only pods and workloads", "only what is pinned"
	repin := func(to string) func(*hook) {
		return func(h *hook) {
			h.MatchConditions[0].Expression = strings.ReplaceAll(h.MatchConditions[0].Expression, n.Name, to)
		}
	}
	for _, c := range []struct {
		refusal string
		change  func(*hook)
	}{
		{shape, func(h *hook) { h.FailurePolicy = new(registrationv1.Fail) }},
		{shape, func(h *hook) { h.TimeoutSeconds = new(int32(30)) }},
		{shape, func(h *hook) {
			h.ClientConfig = registrationv1.WebhookClientConfig{Service: &registrationv1.ServiceReference{Namespace: n.Name, Name: "a"}}
		}},
		{resources, func(h *hook) { h.Rules[0].Resources = []string{"pods", "secrets"} }},
		{resources, func(h *hook) { h.Rules[0].Resources = []string{"pods/*"} }},
		{resources, func(h *hook) { h.Rules[0].APIGroups = []string{"*"} }},
		{resources, func(h *hook) { h.Rules[0].Operations = []registrationv1.OperationType{registrationv1.Delete} }},
		{pinned, func(h *hook) { h.MatchConditions = nil }},
		{pinned, func(h *hook) { h.MatchConditions[0].Expression += " || true" }},
		{pinned, repin("another")},
		{pinned, repin(n.Name + "-[0-9]+")},
	} {
		change := func(changed *webhookConfiguration) { c.change(&changed.Webhooks[0]) }
		expect.NoError(t, harness.RefusedWith(update(controlplane.Node(n.Name), change), c.refusal))
		expect.NoError(t, update(controlplane.Admin(), change))
	}
	expect.NoError(t, harness.RefusedWith(update(controlplane.Node(n.Name), func(c *webhookConfiguration) {
		c.Webhooks = append(c.Webhooks, c.Webhooks[0])
		c.Webhooks[1].Name = "second.example.com"
	}), shape))

	account := controlplane.User{Name: deployedAccount}
	for _, other := range []controlplane.User{controlplane.Node("another"), account} {
		expect.NoError(t, harness.RefusedWith(update(other, func(*webhookConfiguration) {}), "only the configuration"))
		expect.NoError(t, harness.RefusedWith(webhooksAs(n, other).Delete(t.Context(), own.Name, metav1.DeleteOptions{DryRun: dryRun}), "only the configuration"))
	}
	_, err := webhooksAs(n, controlplane.Node(n.Name)).Create(t.Context(), &webhookConfiguration{ObjectMeta: harness.Named(own.Name + "-0")}, dryCreate())
	expect.NoError(t, harness.RefusedWith(err, "only the configuration"))
	for first, nodes := range map[string]string{deployedName: deployedName, deployedName + "-0": deployedName + "-[0-9]+"} {
		accounts := &webhookConfiguration{ObjectMeta: harness.Named("vkubelet-" + first), Webhooks: own.DeepCopy().Webhooks}
		repin(nodes)(&accounts.Webhooks[0])
		_, err := webhooksAs(n, account).Create(t.Context(), accounts, dryCreate())
		expect.NoError(t, err)
	}
}

// The agent is a user whom the manifest leaves out, and who like a service account may not create pods.
func TestWebhookNeedsItsRightsAndDoctorCountsItsCalls(t *testing.T) {
	t.Parallel()
	n := withWebhook(harness.NewNode(t, "VKUBELET_PROVIDER=mock"))
	user := "agent-of-" + n.Name
	n.ActAs(controlplane.User{Name: user})
	grant := func(groups, resources, verbs string) {
		n.Grant(user, rbacv1.PolicyRule{APIGroups: strings.Split(groups, ","), Resources: strings.Fields(resources), Verbs: strings.Fields(verbs)})
	}
	grant(",coordination.k8s.io", "nodes nodes/status leases events", "get list watch create update patch")
	grant("authorization.k8s.io", "subjectaccessreviews", "create")
	grant("", "pods pods/status services", "get list watch patch delete")

	const fix = "kubectl apply -f deploy/kubernetes/admission.yaml"
	n.RefusesToStart(1, "the Admission gate is on", "validatingwebhookconfigurations", fix)
	runDoctor(n).has("FAIL Admission gate", fix)

	bind := func(wanted bool, command ...string) {
		n.Kubectl(command...)
		awaitTrue(t, "the binding to count", func() bool {
			return wanted == (harness.Execute(t, n.Command("auth", "can-i", "create", "validatingwebhookconfigurations", "--as="+user)).Code == 0)
		})
	}
	grantWebhooks(n)
	bind(true, "create", "clusterrolebinding", user, "--clusterrole=vkubelet-admission", "--user="+user)
	n.Start()
	awaitWebhook(n, "be registered", func(*webhookConfiguration) bool { return true })
	runDoctor(n).has("warn admission webhook", "never been called")
	pod := n.Pod("windows", harness.Idle)
	pod.Spec.OS = &v1.PodOS{Name: v1.Windows}
	n.AwaitDenial(pod, "the OS field")
	runDoctor(n).has("ok admission webhook", "it has been called")

	bind(false, "delete", "clusterrolebinding", user)
	n.Kubectl("delete", "validatingwebhookconfiguration", "vkubelet-"+n.Name)
	const warning = "cannot keep the admission webhook registered"
	n.AwaitLog(warning)
	bind(true, "create", "clusterrolebinding", user, "--clusterrole=vkubelet-admission", "--user="+user)
	awaitWebhook(n, "come back with the rights", func(*webhookConfiguration) bool { return true })
	expect.Equal(t, "the warnings", strings.Count(n.AgentLog(), warning), 1)
}

func TestDoctorTriesTheWebhook(t *testing.T) {
	t.Parallel()
	n := withWebhook(harness.NewNode(t))
	grantWebhooks(n)
	report := runDoctor(n).healthy()
	report.has("ok admission port")
	report.has("skip admission webhook", "only while the agent runs")

	n.Start()
	n.AwaitDenial(podWithClaim(n, "db"), claimField)
	n.Kubectl("label", "namespace", n.Name, "pod-security.kubernetes.io/enforce=restricted")
	awaitTrue(t, "the probe to arrive", func() bool {
		report = runDoctor(n)
		return strings.Contains(report.text, "the API server reaches it")
	})
	report.healthy().has("ok admission webhook", "points at 127.0.0.1:")
	pods, err := n.Pods.List(t.Context(), metav1.ListOptions{})
	expect.NoError(t, err)
	expect.Equal(t, "pods stored", len(pods.Items), 0)
	runDoctor(n, "VKUBELET_NAMESPACE=default").has("FAIL admission webhook", "not as these settings would have it")
}
