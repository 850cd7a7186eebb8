package gates

import (
	"context"
	"fmt"
	"net"
	"net/netip"

	"golang.org/x/sync/errgroup"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/vkubelet/vkubelet/agent/admission"
	"github.com/vkubelet/vkubelet/agent/config"
	"github.com/vkubelet/vkubelet/httpapi"
	"github.com/vkubelet/vkubelet/kube/webhook"
)

func admissionGate(c *config.Config) Gate {
	return Gate{Name: Admission, Manifest: "admission.yaml", rights: WebhookScope(c).Rights(), prepare: prepareAdmission}
}

// WebhookScope says which pods the Admission gate's webhook reviews.
func WebhookScope(c *config.Config) webhook.Scope {
	return webhook.Scope{NodeName: c.NodeName, Numbered: c.NodeCount > 1, Provider: c.Provider, Namespace: c.Namespace}
}

func prepareAdmission(_ context.Context, n Node) (func(context.Context) error, error) {
	c := n.Config
	pair, caBundle, err := httpapi.WebhookPair(c.NodeName, n.IP.AsSlice())
	if err != nil {
		return nil, fmt.Errorf("cannot make the webhook's certificate: %w", err)
	}
	listener, err := net.Listen("tcp", c.ListenOn(c.AdmissionPort))
	if err != nil {
		return nil, fmt.Errorf("cannot serve the webhook: %w; check %s and VKUBELET_LISTEN_ADDRESS", err, config.AdmissionPortVariable)
	}
	reviewer := admission.Reviewer{
		NodeNames: sets.New(c.NodeNames()...), Node: n.Nodes.Node,
		Provider: c.Provider, Backend: n.Provider, Namespace: c.Namespace, Trim: c.Kind.TrimPod,
	}
	registration := webhook.Registration{
		Scope: WebhookScope(c), Client: n.Client, Owner: n.Nodes.First().Node, Log: n.Log,
		Address: netip.AddrPortFrom(n.IP, listener.Addr().(*net.TCPAddr).AddrPort().Port()), CABundle: caBundle,
	}
	return func(ctx context.Context) error {
		tasks, ctx := errgroup.WithContext(ctx)
		tasks.Go(func() error {
			return httpapi.ServeWebhook(ctx, listener, httpapi.WebhookOptions{Certificate: pair, Review: reviewer.Review, Log: n.Log})
		})
		tasks.Go(func() error { return registration.Run(ctx) })
		return tasks.Wait()
	}, nil
}
