package agent

import (
	"context"
	"fmt"
	"strings"

	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/kube/diagnose"
)

// duty is a controller behind a feature gate.
type duty struct {
	gate string
	// manifest is the file that grants the rights.
	manifest string
	rights   []kube.Right
	// prepare runs once the provider is open, before the Node is registered. What it
	// returns runs from the registration on, for the rest of the agent's life.
	prepare func(context.Context, *servedNode) (run func(context.Context) error, err error)
	// check is the doctor's look at the duty, once the rights are there.
	check func(context.Context, *doctor, *diagnose.Cluster) findings
}

// duties returns those whose gates are on.
func (c *Config) duties() []duty {
	var on []duty
	if c.FeatureGates.Routes {
		on = append(on, routesDuty())
	}
	if c.FeatureGates.LoadBalancer {
		on = append(on, c.balancerDuty())
	}
	if c.FeatureGates.Admission {
		on = append(on, c.admissionDuty())
	}
	return on
}

// lacking says which of the duty's rights the agent lacks, or nothing.
func (d duty) lacking(ctx context.Context, client *kube.Client) (string, error) {
	var missing []string
	for _, right := range d.rights {
		denied, err := client.Denied(ctx, right)
		if err != nil {
			return "", err
		}
		if len(denied.Verbs) > 0 {
			missing = append(missing, denied.String())
		}
	}
	return strings.Join(missing, "; "), nil
}

func (d duty) grant() string { return "kubectl apply -f deploy/kubernetes/" + d.manifest }

// requireRights fails with no ConfigError, so that systemd tries again: the manifest may yet be
// applied, and an API server that has just started denies what it will soon allow.
func (a *agent) requireRights(ctx context.Context, client *kube.Client) error {
	var refusals []string
	for _, d := range a.Config.duties() {
		var missing string
		err := kube.Await(ctx, a.Log, "the review of the "+d.gate+" gate's rights", func(ctx context.Context) (err error) {
			missing, err = d.lacking(ctx, client)
			return err
		})
		if err != nil {
			return err
		}
		if missing != "" {
			refusals = append(refusals, fmt.Sprintf("the %s gate is on, but the agent may not %s: run %s", d.gate, missing, d.grant()))
		}
	}
	if refusals != nil {
		return fmt.Errorf("%s (or change %s)", strings.Join(refusals, ", and "), gatesVariable)
	}
	return nil
}

func (n *servedNode) prepareDuties(ctx context.Context) error {
	for _, d := range n.Config.duties() {
		run, err := d.prepare(ctx, n)
		if err != nil {
			return fmt.Errorf("the %s gate: %w", d.gate, err)
		}
		n.duties = append(n.duties, func() { n.launch("the "+d.gate+" gate", run) })
	}
	return nil
}

func (d *doctor) checkDuties(ctx context.Context, cluster *diagnose.Cluster) {
	if d.lacks([]string{gatesVariable}, "feature gates") {
		return
	}
	for _, duty := range d.config.duties() {
		check := diagnose.Check(duty.gate + " gate")
		d.run(ctx, check, func(ctx context.Context) findings {
			missing, err := duty.lacking(ctx, cluster.Client())
			switch {
			case err != nil:
				return findings{check.Warn("cannot ask about its rights: %v", err).Run("kubectl auth can-i --list, with the agent's kubeconfig")}
			case missing != "":
				return findings{check.Fail("may not %s", missing).Fix("%s", duty.grant())}
			}
			return append(findings{check.OK("the rights of %s are granted", duty.manifest)}, duty.check(ctx, d, cluster)...)
		})
	}
}
