"""Real `l3agent run` processes on the functional tests' hosts, with RabbitMQ and the scripted server.

    class MyTest(HostsTestCase):
        def test_it(self):
            node = self.node("net1", agent={"extensions": "fip_qos"})  # Options by section.
            site = self.site(node)  # A router with a VM, and an upstream router.
            agent = node.start(user="neutron", through="rootwrap")  # Returns when it is ready.
            self.assert_routes(site)
            site.router.add_floating_ip(site.vm.port)
            self.notify(site.router)
            self.assertIn("ready", node.l3agent("status", *node.flags).stdout)
            self.assertEqual(0, agent.stop(), agent.output())

`Node.start` also takes flags, a venv, an environment and a command prefix; `Node.spawn` starts any command.
"""
