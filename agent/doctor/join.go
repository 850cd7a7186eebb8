package doctor

import (
	"context"
	"errors"
	"slices"

	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/kube/diagnose"
	"github.com/vkubelet/vkubelet/kube/join"
)

const checkJoining diagnose.Check = "joining"

// renewal says how to come by other credentials.
func (d *doctor) renewal() string {
	switch {
	case d.config.Joining == nil:
		return "put this node's credentials in KUBECONFIG, or unset that and join with VKUBELET_TOKEN"
	case d.config.BootstrapKubeconfig != "":
		return "put a valid token in " + string(d.config.BootstrapKubeconfig) + " and restart the agent, which then joins afresh"
	}
	return "set VKUBELET_TOKEN to a token from `kubeadm token create` and restart the agent, which then joins afresh"
}

// identify returns nil if the credentials are of no use.
func (d *doctor) identify(ctx context.Context, cluster *diagnose.Cluster) *diagnose.Identity {
	config := d.config
	return examine(ctx, d, diagnose.CheckCredentials, func(ctx context.Context) (*diagnose.Identity, findings) {
		who, whose := cluster.Identify(ctx, config.NodeName, d.renewal())
		found := findings{whose, diagnose.Expiry(config.Credentials, cluster, d.renewal())}
		if who != nil || config.Joining == nil || !config.Joining.CanJoin() {
			return who, found
		}
		joining := d.judgeJoining(ctx)
		if joining.Level == diagnose.OK {
			// The agent will replace them by itself.
			for i := range found {
				if found[i].Level == diagnose.Fail {
					found[i].Level, found[i].Advice = diagnose.Warn, nil
				}
			}
		}
		return nil, append(found, joining)
	})
}

// checkFirstJoin is for a node that has no certificate.
func (d *doctor) checkFirstJoin(ctx context.Context) {
	left := []diagnose.Check{diagnose.CheckServer, checkJoining}
	if d.lacks([]string{"VKUBELET_TOKEN", "VKUBELET_CA_CERT_HASH", "VKUBELET_BOOTSTRAP_KUBECONFIG", "VKUBELET_NODE_NAME", "VKUBELET_STATE_DIR"}, left...) {
		return
	}
	cluster := examine(ctx, d, diagnose.CheckServer, func(ctx context.Context) (*diagnose.Cluster, findings) {
		creds, err := d.firstContact()
		if err != nil {
			return nil, findings{diagnose.CheckServer.Fail("%v", err).Fix("set VKUBELET_SERVER to the API server's address")}
		}
		cluster, found := diagnose.Connect(ctx, creds, d.clientOptions())
		// With a token, whether to trust the server is a part of joining.
		return cluster, slices.DeleteFunc(found, func(f diagnose.Finding) bool { return creds.Unverified && f.Check == string(diagnose.CheckTLS) })
	})
	if cluster == nil {
		d.skip("the API server has to be reached first", checkJoining)
		return
	}
	d.run(ctx, checkJoining, func(ctx context.Context) findings { return findings{d.judgeJoining(ctx)} })
}

// firstContact has no secret in it unless it can verify the server.
func (d *doctor) firstContact() (*kube.Credentials, error) {
	c := d.config
	if c.BootstrapKubeconfig != "" {
		return kube.LoadCredentials([]string{string(c.BootstrapKubeconfig)}, string(c.Server))
	}
	return kube.Cluster{Server: string(c.Server), Unverified: true}.WithToken("")
}

func (d *doctor) judgeJoining(ctx context.Context) diagnose.Finding {
	err := d.config.Joining.Check(ctx, d.clientOptions())
	switch _, misset := errors.AsType[*join.SettingError](err); {
	case misset:
		return failure(checkJoining, err.Error(), "; ", "correct that variable")
	case errors.Is(err, join.ErrPending) && !d.agentRuns(): // it holds nobody up
	case err != nil:
		return failure(checkJoining, err.Error(), "; ", d.renewal())
	case d.agentRuns():
		return checkJoining.Fail("the bootstrap credentials work, but the running agent has no valid certificate").
			Fix("restart the agent if its settings have changed; otherwise `systemctl status vkubelet` and its log say what it waits for")
	}
	return checkJoining.OK("the server is trusted, and the bootstrap credentials may ask for a certificate, as the agent will when it starts")
}
