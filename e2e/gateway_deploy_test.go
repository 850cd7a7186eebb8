package e2e

import (
	"context"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	authorizationv1 "k8s.io/api/authorization/v1"
	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"

	"github.com/vkubelet/vkubelet/e2e/controlplane"
	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

const (
	// gatewayName names the namespace and nearly every object in gateway.yaml.
	gatewayName    = "vkubelet-gateway"
	gatewayManager = "gateway.virtual-kubelet.io"
)

func clientAs(n *harness.Node, user controlplane.User) kubernetes.Interface {
	config, err := n.Cluster.Config(user)
	expect.NoError(n.T, err)
	client, err := kubernetes.NewForConfig(config)
	expect.NoError(n.T, err)
	return client
}

func managedSlice(name, service, manager string) *discoveryv1.EndpointSlice {
	slice := &discoveryv1.EndpointSlice{
		ObjectMeta: harness.Named(name), AddressType: discoveryv1.AddressTypeIPv4,
		Endpoints: []discoveryv1.Endpoint{{Addresses: []string{"192.0.2.1"}}},
	}
	if manager != "" {
		slice.Labels = map[string]string{discoveryv1.LabelServiceName: service, discoveryv1.LabelManagedBy: manager}
	}
	return slice
}

// awaitRefusal repeats a dry run, as a policy takes a moment to apply.
func awaitRefusal(t *testing.T, what, message string, try func(context.Context) error) {
	t.Helper()
	expect.Eventually(t, "the refusal of "+what, func(ctx context.Context) error { return harness.RefusedWith(try(ctx), message) })
}

func TestGatewayManifestConfinesTheGatewayAndTheNodes(t *testing.T) {
	t.Parallel()
	n := harness.NewNode(t) // For its namespace: its own agent never runs.
	harness.Succeed(t, n.Command("apply", "--namespace=", "--warnings-as-errors", "--filename="+filepath.Join(deployDir, "kubernetes", "gateway.yaml")))
	gateway := clientAs(n, controlplane.User{Name: "system:serviceaccount:" + gatewayName + ":" + gatewayName})
	node := clientAs(n, controlplane.Node(n.Name))
	dryRun := []string{metav1.DryRunAll}

	t.Run("slices", func(t *testing.T) {
		create := func(client kubernetes.Interface, namespace string, slice *discoveryv1.EndpointSlice, dryRun ...string) func(context.Context) error {
			return func(ctx context.Context) error {
				_, err := client.DiscoveryV1().EndpointSlices(namespace).Create(ctx, slice, metav1.CreateOptions{DryRun: dryRun})
				return err
			}
		}
		patch := func(client kubernetes.Interface, name, patch string) func(context.Context) error {
			return func(ctx context.Context) error {
				_, err := client.DiscoveryV1().EndpointSlices(n.Name).Patch(ctx, name, types.MergePatchType, []byte(patch), metav1.PatchOptions{DryRun: dryRun})
				return err
			}
		}
		remove := func(client kubernetes.Interface, name string) func(context.Context) error {
			return func(ctx context.Context) error {
				return client.DiscoveryV1().EndpointSlices(n.Name).Delete(ctx, name, metav1.DeleteOptions{DryRun: dryRun})
			}
		}
		relabel := func(manager string) string {
			return fmt.Sprintf(`{"metadata":{"labels":{%q:%q}}}`, discoveryv1.LabelManagedBy, manager)
		}
		const divert = `{"endpoints":[{"addresses":["192.0.2.2"]}]}`
		const ownOnly, reserved, apiServer = "the gateway writes only", "only the gateway writes", "default/kubernetes"
		expect.Eventually(t, "the gateway's rights", create(gateway, n.Name, managedSlice("ours", "web", gatewayManager)))
		expect.NoError(t, create(n.Admin, n.Name, managedSlice("theirs", "web", "another"))(t.Context()))

		for what, c := range map[string]struct {
			try     func(context.Context) error
			message string
		}{
			"a slice with no labels":     {create(gateway, n.Name, managedSlice("new", "", ""), dryRun...), ownOnly},
			"a change to another's":      {patch(gateway, "theirs", divert), ownOnly},
			"adopting another's":         {patch(gateway, "theirs", relabel(gatewayManager)), ownOnly},
			"disowning its own":          {patch(gateway, "ours", relabel("another")), ownOnly},
			"deleting another's":         {remove(gateway, "theirs"), ownOnly},
			"a slice for the API server": {create(gateway, "default", managedSlice("new", "kubernetes", gatewayManager), dryRun...), apiServer},
			"a forged slice":             {create(n.Admin, n.Name, managedSlice("new", "web", gatewayManager), dryRun...), reserved},
			"a forged label":             {patch(n.Admin, "theirs", relabel(gatewayManager)), reserved},
			"a forged endpoint":          {patch(n.Admin, "ours", divert), reserved},
			"a forged port":              {patch(n.Admin, "ours", `{"ports":[{"port":1}]}`), reserved},
			"a forged record":            {patch(n.Admin, "ours", `{"metadata":{"annotations":{"a":"b"}}}`), reserved},
			"taking the label off":       {patch(n.Admin, "ours", relabel("another")), reserved},
		} {
			awaitRefusal(t, what, c.message, c.try)
		}
		for _, allowed := range []func(context.Context) error{
			patch(gateway, "ours", divert), remove(gateway, "ours"), patch(n.Admin, "theirs", divert),
			create(gateway, "default", managedSlice("new", "web", gatewayManager), dryRun...),
			// What the garbage collector and the namespace controller do.
			patch(n.Admin, "ours", `{"metadata":{"finalizers":["orphan"],"ownerReferences":[{"apiVersion":"v1","kind":"Namespace","name":"gone","uid":"1"}]}}`),
			remove(n.Admin, "ours"),
		} {
			expect.NoError(t, allowed(t.Context()))
		}
	})

	t.Run("service", func(t *testing.T) {
		patch := func(patch string) func(context.Context) error {
			return func(ctx context.Context) error {
				_, err := gateway.CoreV1().Services(gatewayName).Patch(ctx, gatewayName, types.MergePatchType, []byte(patch), metav1.PatchOptions{DryRun: dryRun})
				return err
			}
		}
		for _, change := range []string{
			`{"spec":{"externalIPs":["192.0.2.1"]}}`, `{"spec":{"type":"NodePort"}}`, `{"spec":{"selector":{"a":"b"}}}`,
			`{"metadata":{"labels":{"a":"b"}}}`, `{"metadata":{"annotations":{"a":"b"}}}`, `{"metadata":{"annotations":null}}`, `{"metadata":{"finalizers":["a/b"]}}`,
		} {
			awaitRefusal(t, change, "changes only its Service's ports", patch(change))
		}
		expect.NoError(t, patch(`{"metadata":{"annotations":{"virtual-kubelet.io/gateway":"{}"}},
			"spec":{"ports":[{"name":"link","port":10270},{"name":"kubelet-11000","port":11000}]}}`)(t.Context()))
	})

	t.Run("rights", func(t *testing.T) {
		for _, c := range []struct {
			who     kubernetes.Interface
			request authorizationv1.ResourceAttributes
		}{
			{gateway, authorizationv1.ResourceAttributes{Verb: "list", Resource: "secrets"}},
			{gateway, authorizationv1.ResourceAttributes{Verb: "patch", Resource: "nodes"}},
			{gateway, authorizationv1.ResourceAttributes{Verb: "patch", Resource: "services", Namespace: gatewayName, Name: "another"}},
			{gateway, authorizationv1.ResourceAttributes{Verb: "patch", Resource: "services", Namespace: "default", Name: gatewayName}},
			{node, authorizationv1.ResourceAttributes{Verb: "patch", Resource: "services", Namespace: gatewayName, Name: gatewayName}},
			{node, authorizationv1.ResourceAttributes{Verb: "create", Resource: "pods", Subresource: "portforward", Namespace: n.Name}},
			{node, authorizationv1.ResourceAttributes{Verb: "create", Resource: "pods", Subresource: "exec", Namespace: gatewayName}},
		} {
			review, err := c.who.AuthorizationV1().SelfSubjectAccessReviews().Create(t.Context(), &authorizationv1.SelfSubjectAccessReview{
				Spec: authorizationv1.SelfSubjectAccessReviewSpec{ResourceAttributes: &c.request},
			}, metav1.CreateOptions{})
			expect.NoError(t, err)
			expect.Equal(t, fmt.Sprintf("may %+v", c.request), review.Status.Allowed, false)
		}
		for _, method := range []string{http.MethodGet, http.MethodPost} {
			awaitTrue(t, "a node's port-forward to get as far as the pod's absence", func() bool {
				return apierrors.IsNotFound(node.CoreV1().RESTClient().Verb(method).
					Namespace(gatewayName).Resource("pods").Name("absent").SubResource("portforward").Do(t.Context()).Error())
			})
		}
	})

	// The pod has then passed the namespace's restricted Pod Security level.
	var pods *v1.PodList
	awaitTrue(t, "the Deployment's pod", func() bool {
		var err error
		pods, err = n.Admin.CoreV1().Pods(gatewayName).List(t.Context(), metav1.ListOptions{})
		return err == nil && len(pods.Items) > 0
	})
	release, err := os.ReadFile("../.github/workflows/release.yml")
	expect.NoError(t, err)
	image, _, _ := strings.Cut(pods.Items[0].Spec.Containers[0].Image, ":")
	expect.Contains(t, "the release workflow", string(release), "IMAGE: "+image+"\n")
}
