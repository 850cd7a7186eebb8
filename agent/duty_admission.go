package agent

import (
	"context"
	"fmt"
	"net"
	"net/netip"

	"golang.org/x/sync/errgroup"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/vkubelet/vkubelet/agent/admission"
	"github.com/vkubelet/vkubelet/httpapi"
	"github.com/vkubelet/vkubelet/kube/diagnose"
	"github.com/vkubelet/vkubelet/kube/webhook"
)

const admissionPortVariable = "VKUBELET_ADMISSION_PORT"

func (c *Config) admissionDuty() duty {
	return duty{gate: "Admission", manifest: "admission.yaml", rights: c.webhookScope().Rights(), prepare: prepareAdmission, check: checkAdmission}
}

func (c *Config) webhookScope() webhook.Scope {
	return webhook.Scope{NodeName: c.NodeName, Numbered: c.NodeCount > 1, Provider: string(c.Provider), Namespace: c.Namespace}
}

func prepareAdmission(_ context.Context, n *servedNode) (func(context.Context) error, error) {
	config := n.Config
	pair, caBundle, err := httpapi.WebhookPair(config.NodeName, n.ip.AsSlice())
	if err != nil {
		return nil, fmt.Errorf("cannot make the webhook's certificate: %w", err)
	}
	listener, err := net.Listen("tcp", config.listenOn(config.AdmissionPort))
	if err != nil {
		return nil, fmt.Errorf("cannot serve the webhook: %w; check %s and VKUBELET_LISTEN_ADDRESS", err, admissionPortVariable)
	}
	reviewer := admission.Reviewer{
		NodeNames: sets.New(config.nodeNames()...), Node: n.nodes.Node,
		Provider: string(config.Provider), Backend: n.provider, Namespace: config.Namespace, Trim: n.Trim,
	}
	registration := webhook.Registration{
		Scope: config.webhookScope(), Client: n.client, Owner: n.nodes.First().Node, Log: n.Log,
		Address: netip.AddrPortFrom(n.ip, listener.Addr().(*net.TCPAddr).AddrPort().Port()), CABundle: caBundle,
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

func checkAdmission(ctx context.Context, d *doctor, cluster *diagnose.Cluster) findings {
	const port diagnose.Check = "admission port"
	config := d.config
	if d.loaded.failed(admissionPortVariable) {
		return findings{port.Skip("%s has to be put right first", admissionPortVariable)}
	}
	found := findings{d.judgePort(ctx, port, config.listenOn(config.AdmissionPort), admissionPortVariable, "VKUBELET_LISTEN_ADDRESS")}
	return append(found, config.webhookScope().Diagnose(ctx, cluster.Client(), d.agentRuns())...)
}
