package e2e

import (
	"testing"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

// webServer serves the file site/index.html, and notes its port.
const webServer = `umask 0; exec perl -MIO::Socket::INET -e '
	$| = 1;
	$server = IO::Socket::INET->new(LocalAddr => "127.0.0.1", Listen => 5) or die;
	print $server->sockport, "\n";
	while ($client = $server->accept) {
		1 while <$client> =~ /\S/;
		open PAGE, "site/index.html";
		print $client "HTTP/1.0 200 OK\r\n\r\n", <PAGE>;
		close $client;
	}' >>"$SCRATCH/ports"`

func TestProcessesComeBackFromTwoPowerCutsWithNoAPIServer(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t)
	n.SetConfigMap("site", map[string]string{"index.html": "open"})
	web := harness.Pin(n.Pod("web", webServer))
	harness.Mount(web, "site", harness.ConfigMapVolume("site"))
	web = n.Run(web)
	n.Notes("ports", 1)
	outage := n.PrepareOfflineBoot(n.Pod)

	const boots = 2
	for boot := 1; boot <= boots; boot++ {
		outage.Boot(func() { n.SetConfigMap("site", map[string]string{"index.html": "closed"}) })
		n.AwaitPage("127.0.0.1:"+n.Notes("ports", 1+boot)[boot], "open")
	}

	outage.Reconnect()
	outage.AwaitRestarts(web, boots)
	n.AwaitPage("127.0.0.1:"+n.Notes("ports", 1)[boots], "closed")
	expect.Equal(t, "the server's runs", len(n.Notes("ports", 1)), 1+boots)
}
