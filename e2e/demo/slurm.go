package main

import (
	"context"
	"fmt"

	"github.com/vkubelet/vkubelet/e2e/machine"
	"github.com/vkubelet/vkubelet/e2e/slurmsite"
)

// playOnSlurm plays the slurm provider's demo as an ordinary user of a site of its own.
func (d *demo) playOnSlurm() int {
	if err := slurmsite.Install(d.modules); err != nil {
		return fail(err)
	}
	if why := slurmsite.Check(); why != nil {
		return fail(fmt.Errorf("PROVIDER=slurm cannot run here: %w. Plain `make demo` runs anywhere, as any user", why))
	}
	door, err := hostListener()
	if err != nil {
		return fail(err)
	}
	return slurmsite.Run(func(site *slurmsite.Site) int {
		user := slurmsite.User()
		shared, err := user.MkdirTemp()
		if err != nil {
			return fail(err)
		}
		if d.binary, err = slurmsite.Publish(d.binary); err != nil {
			return fail(err)
		}
		fmt.Printf("Slurm is up, with one compute node. The agent will run on the login node, as %s.\n", user.Name)
		return d.play(script{
			ip: machine.IP, env: slurmsite.AgentEnv(shared), user: user.Credential(),
			steps:   []step{func(ctx context.Context) error { return d.runWeb(ctx, site.Registry) }, showQueue, d.lookAtWeb},
			suggest: func() error { return d.suggestForContainers(door) },
		})
	})
}

func showQueue(ctx context.Context) error {
	announce("squeue: each pod is one job, and both listen on port 8080 of the same compute node")
	queue, err := slurmsite.User().Output(ctx, "squeue", "--format=%5i %9P %36j %6u %8T %5M %N")
	fmt.Println(queue)
	return err
}
