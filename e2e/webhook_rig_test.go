package e2e

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	registrationv1 "k8s.io/api/admissionregistration/v1"
	appsv1 "k8s.io/api/apps/v1"
	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	typedv1 "k8s.io/client-go/kubernetes/typed/admissionregistration/v1"

	"github.com/vkubelet/vkubelet/e2e/controlplane"
	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

type webhookConfiguration = registrationv1.ValidatingWebhookConfiguration

const twoNodes = "VKUBELET_NODE_COUNT=2"

// withWebhook turns the gate on for the node's namespace alone, so that other tests' pods pass.
func withWebhook(n *harness.Node) *harness.Node {
	n.Env = append(n.Env, "VKUBELET_FEATURE_GATES=Admission=true", "VKUBELET_ADMISSION_PORT=0", "VKUBELET_NAMESPACE="+n.Name)
	return n
}

// grantWebhooks applies the manifest as it is, which gives no other test's node a right that it would use.
func grantWebhooks(n *harness.Node) {
	n.T.Helper()
	// Only a server-side apply may overlap with another test's.
	n.Kubectl("apply", "--server-side", "--filename="+filepath.Join(deployDir, "kubernetes", "admission.yaml"))
	expect.Eventually(n.T, "the grant and its policy", func(ctx context.Context) error {
		_, err := webhooksAs(n, controlplane.Node(n.Name)).Create(ctx, &webhookConfiguration{ObjectMeta: harness.Named("another")}, dryCreate())
		return harness.RefusedWith(err, "only the configuration vkubelet-<its node>")
	})
}

func startWebhook(n *harness.Node) *harness.Node {
	n.T.Helper()
	grantWebhooks(withWebhook(n))
	n.Start()
	awaitWebhook(n, "be registered", func(*webhookConfiguration) bool { return true })
	return n
}

func webhooksOf(n *harness.Node) typedv1.ValidatingWebhookConfigurationInterface {
	return n.Admin.AdmissionregistrationV1().ValidatingWebhookConfigurations()
}

func webhooksAs(n *harness.Node, user controlplane.User) typedv1.ValidatingWebhookConfigurationInterface {
	n.T.Helper()
	config, err := n.Cluster.Config(user)
	expect.NoError(n.T, err)
	return typedv1.NewForConfigOrDie(config).ValidatingWebhookConfigurations()
}

func webhookName(n *harness.Node) string {
	if slices.Contains(n.Env, twoNodes) {
		return "vkubelet-" + n.Name + "-0"
	}
	return "vkubelet-" + n.Name
}

func awaitWebhook(n *harness.Node, what string, condition func(*webhookConfiguration) bool) (stored *webhookConfiguration) {
	n.T.Helper()
	expect.Eventually(n.T, "the webhook to "+what, func(ctx context.Context) (err error) {
		if stored, err = webhooksOf(n).Get(ctx, webhookName(n), metav1.GetOptions{}); err == nil && !condition(stored) {
			return fmt.Errorf("it is %v", stored)
		}
		return err
	})
	return stored
}

func webhookIsGone(n *harness.Node) bool {
	_, err := webhooksOf(n).Get(n.T.Context(), webhookName(n), metav1.GetOptions{})
	return apierrors.IsNotFound(err)
}

func dryCreate() metav1.CreateOptions {
	return metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}}
}

// awaitKubectl repeats a command, with the object as its input, until it ends as wanted.
// A webhook that is slow on a busy machine is skipped.
func awaitKubectl[T any](n *harness.Node, object T, code int, part string, args ...string) (outcome harness.Outcome) {
	n.T.Helper()
	input, err := json.Marshal(object)
	expect.NoError(n.T, err)
	expect.Eventually(n.T, fmt.Sprint("kubectl ", args), func(context.Context) error {
		cmd := n.Command(args...)
		cmd.Stdin = bytes.NewReader(input)
		if outcome = harness.Execute(n.T, cmd); outcome.Code != code || !strings.Contains(outcome.Stderr, part) {
			return fmt.Errorf("got %+v, want code %d and %q", outcome, code, part)
		}
		return nil
	})
	return outcome
}

func podWithClaim(n *harness.Node, name string) *v1.Pod {
	pod := n.Pod(name, harness.Idle)
	harness.Mount(pod, "data", v1.VolumeSource{PersistentVolumeClaim: &v1.PersistentVolumeClaimVolumeSource{ClaimName: "data"}})
	return pod
}

// idleDeployment is pinned by the node's hostname, and has no replicas.
func idleDeployment(n *harness.Node, pod *v1.Pod) *appsv1.Deployment {
	pods := template(n, pod, v1.RestartPolicyAlways)
	return &appsv1.Deployment{
		TypeMeta: metav1.TypeMeta{APIVersion: "apps/v1", Kind: "Deployment"}, ObjectMeta: harness.Named(pod.Name),
		Spec: appsv1.DeploymentSpec{Replicas: new(int32(0)), Selector: &metav1.LabelSelector{MatchLabels: pods.Labels}, Template: pods},
	}
}
