package example;

import org.apache.dubbo.config.ProtocolConfig;
import org.apache.dubbo.config.ServiceConfig;
import org.apache.dubbo.config.bootstrap.DubboBootstrap;

/** Serves {@link Greeter}. It also takes the system properties {@code protocol}, {@code host} and {@code port}. */
public class Provider implements Greeter {
    @Override
    public String greet(String name) {
        return "Hello " + name + ", from Java";
    }

    public static void main(String[] arguments) {
        // Dubbo takes a loopback address, like none at all, to mean every interface.
        ProtocolConfig protocol = new ProtocolConfig(System.getProperty("protocol", "tri"));
        protocol.setPort(Integer.getInteger("port", 50051));
        protocol.setHost(System.getProperty("host"));

        ServiceConfig<Greeter> service = new ServiceConfig<>();
        service.setInterface(Greeter.class);
        service.setGroup(Common.GROUP);
        service.setVersion(Common.VERSION);
        service.setRef(new Provider());

        DubboBootstrap bootstrap = Common.bootstrap("greeter-provider").protocol(protocol).service(service).start();
        System.out.println("READY");
        bootstrap.await();
    }
}
